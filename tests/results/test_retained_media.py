"""Media that cannot be rendered again are retained, and none is rendered from a wrong source."""

import os
import shutil
from pathlib import Path

import pytest

import vadcli
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    get_sample_path,
    read_csv_rows,
    run_ffmpeg,
    write_sample_stills,
)

CLIP_OPTIONS = ("--model", SAMPLE_MODEL_PATH, "--no-overlay", "--clips")


def read_media_contents(directory="results"):
    return {
        path.read_bytes() for path in Path(directory).rglob("*") if path.suffix in (".mp4", ".jpg")
    }


def read_thresholds():
    return {result.manifest.rules.threshold for result in vadcli.load_results("results")}


def test_event_videos_are_retained_while_the_source_is_missing(vad):
    vad(
        "score",
        shutil.copy(get_sample_path("runner"), "gone.mp4"),
        get_sample_path("quiet"),
        *CLIP_OPTIONS,
    )
    before = read_media_contents()
    assert len(before) == 2
    Path("gone.mp4").rename("away.mp4")
    for threshold, event_count in ((1.3, 1), (4, 0), (1.1, 1)):
        assert "still show the previous events" in vad("events", "--threshold", threshold).stderr
        assert (read_media_contents(), read_thresholds()) == (before, {threshold})
        assert len(read_csv_rows("results/gone/events.csv")) == event_count
    page = vadcli.write_report().read_text("utf-8")
    assert [f"gone/kept/{path.name}" in page for path in Path("results/gone/kept").iterdir()] == [
        True,
        True,
    ]

    Path("away.mp4").rename("gone.mp4")
    assert vad("events").stderr == ""
    assert Path("results/gone/events/0001.mp4").exists()
    assert not Path("results/gone/kept").exists()


def test_threshold_changes_even_if_requested_videos_cannot_be_rendered(vad):
    vad(
        "score",
        shutil.copy(get_sample_path("runner"), "gone.mp4"),
        get_sample_path("quiet"),
        *CLIP_OPTIONS[:-1],
    )
    Path("gone.mp4").unlink()
    assert "moved or changed" in vad("events", "--threshold", 1.3, "--clips", status=1).stderr
    assert read_thresholds() == {1.3}


def test_contact_sheet_is_retained_while_the_images_are_missing(vad):
    write_sample_stills("good", "t", 12)
    vadcli.train("good", stills=True, method="svdd", steps=1, pretrain_steps=1)
    vad("score", "good")
    write_sample_stills("good", "l", 1)
    assert vad("score", "good").stderr == ""  # adding images is not a replaced source
    before = read_media_contents()
    shutil.rmtree("good")
    vad("events", "--threshold", 1.3)
    assert (len(before), read_media_contents(), read_thresholds()) == (1, before, {1.3})


@pytest.mark.parametrize("preserve_mtime", [False, True])
def test_replaced_source_of_the_same_size_is_detected(vad, preserve_mtime):
    night = Path("night.mp4")
    runner, quiet = (
        get_sample_path(name).read_bytes().ljust(2**20, b"\0") for name in ("runner", "quiet")
    )
    night.write_bytes(runner)
    vad("score", night, *CLIP_OPTIONS)
    before, status = read_media_contents(), night.stat()
    night.write_bytes(quiet)
    if preserve_mtime:
        os.utime(night, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "moved or changed" in vad("events", "--threshold", 1.3).stderr
    assert read_media_contents() == before
    process = vad("score", night, *CLIP_OPTIONS)
    assert "night: no events" in process.stdout
    assert "earlier-1" in process.stderr
    assert read_media_contents("results/night/earlier-1") == before


def test_grown_source_leaves_no_outdated_videos(vad):
    run_ffmpeg("-i", get_sample_path("runner"), "-c", "copy", "whole.ts")
    content = Path("whole.ts").read_bytes()
    for length in (len(content) * 3 // 4, len(content)):
        Path("night.ts").write_bytes(content[:length])
        assert "night: 1 event\n" in vad("score", "night.ts", *CLIP_OPTIONS).stdout
    assert len(read_media_contents()) == 2
