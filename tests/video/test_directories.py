import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import SAMPLE_MODEL_PATH, read_csv_rows, read_sample_frames
from vadcli.video.clips import find_clips


def save_frames(directory, frames, pattern="{:03d}.tif"):
    Path(directory).mkdir(parents=True)
    for index, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(Path(directory) / pattern.format(index))


def test_ucsd_directory_layout_is_scored_and_evaluated(vad):
    save_frames("Test/Test001", read_sample_frames("runner")[20:90])
    save_frames("Test/Test002", read_sample_frames("quiet")[:40])
    masks = np.zeros((70, 320, 480), np.uint8)
    masks[22:, 190:240] = 255
    save_frames("Test/Test001_gt", masks, "frame{:03d}.bmp")
    script = "".join(
        f"TestVideoFile{{end+1}}.gt_frame = [{frame_range}];\n" for frame_range in ("23:70", "")
    )
    Path("Test/UCSDped2.m").write_text(script)
    for unrelated_name in (
        ".DS_Store",
        "._UCSDped2.m",
        "UCSDped2.m~",
        "Test001/._001.tif",
        "Test001/Thumbs.db",
    ):
        Path("Test", unrelated_name).write_bytes(b"\0\5\x16\7")
    damaged = Path("Test/Test001/010.tif")
    damaged.write_bytes(damaged.read_bytes()[:5000])

    assert (
        "Test001: damage at 0:00:00.9-0:00:01.0"
        in vad("score", "Test/", "--model", SAMPLE_MODEL_PATH).stderr
    )
    assert sorted(path.name for path in Path("results").glob("T*")) == ["Test001", "Test002"]
    assert [int(row["frame"]) for row in read_csv_rows("results/Test001/scores.csv")] == [
        *range(9),
        *range(10, 70),
    ]
    metrics = json.loads(vad("eval", "--gt", "Test/", "--json").stdout)
    assert (metrics["frames"], metrics["anomalous_frames"]) == (109, 48)
    assert metrics["frame_auc"] > 0.95
    assert metrics["pixel_auc"] is not None


def test_damaged_tiff_of_ped1_is_skipped(data_directory):
    (clip,), _ = find_clips([data_directory / "as_distributed" / "ped1_Test017_tif"])
    with clip.open(10) as reader:
        assert [frame.index for frame in reader] == [*range(12), *range(13, 24)]


def test_missing_frames_keep_their_indices_and_unrelated_image_is_ignored():
    save_frames("clip", read_sample_frames("quiet")[:20], "f{}.png")
    Path("clip/f7.png").rename("clip/background.png")
    for index in range(8, 13):
        Path(f"clip/f{index}.png").unlink()
    (clip,), _ = find_clips(["clip"])
    with clip.open(10) as reader:
        assert [frame.index for frame in reader] == [*range(6), *range(12, 20)]


def test_discovery_skips_results_thumbnails_and_symlink_loops(scored_results_directory):
    shutil.copytree(scored_results_directory / "quiet", "tree/results/quiet")
    Path("tree/cam").mkdir()
    for name in ("a.MP4", "a.jpg", "b.avi", "b.jpg", "notes.txt"):
        Path("tree/cam", name).touch()
    Path("tree/cam/again").symlink_to("..")
    clips, errors = find_clips(["tree", "tree/cam/b.avi", "absent"])
    assert [clip.path.as_posix() for clip in clips] == ["tree/cam/a.MP4", "tree/cam/b.avi"]
    assert [str(error) for error in errors] == ["absent: No such file or directory"]


@pytest.mark.parametrize(
    "command", [("train", "--normal"), ("score", "--model", SAMPLE_MODEL_PATH)]
)
def test_error_for_unrelated_images_suggests_stills(vad, command):
    noise = np.random.default_rng(0).integers(0, 255, (12, 4, 6), np.uint8)
    save_frames("photos", noise.repeat(20, 1).repeat(20, 2))
    assert "--stills" in vad(*command, "photos", status=1).stderr
