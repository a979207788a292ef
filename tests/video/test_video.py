import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import vadcli
from benchmarks.common import write_video
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    VAD_COMMAND,
    find_program,
    get_sample_path,
    read_sample_frames,
    run_ffmpeg,
)
from vadcli.arrays import Size
from vadcli.errors import VadError
from vadcli.video.clips import find_clips
from vadcli.video.video import open_video

X264 = ("-c:v", "libx264", "-preset", "veryfast", "-g", "20")
X265 = ("-c:v", "libx265", "-preset", "ultrafast", "-g", "20", "-x265-params", "log-level=none")


def read_video(path):
    with open_video(Path(path)) as reader:
        return reader, list(reader)


def test_all_75_encodings_of_a_clip(data_directory, vad):
    script = data_directory.parent / "tools" / "make_video_variants.py"
    if not script.exists():
        pytest.skip(f"{script} is absent")
    find_program("ffmpeg")
    run_ffmpeg("-ss", 3.5, "-i", get_sample_path("runner"), "-r", 25, "-frames:v", 48, "source.mp4")
    subprocess.run([sys.executable, script, "source.mp4", "variants"], check=True)
    (reference,) = vadcli.score(
        "variants/reference", SAMPLE_MODEL_PATH, "reference", overlay=False, fps=25
    )
    assert np.ptp(reference.scores.score) > 0.05
    rows = [line.split("\t") for line in Path("variants/manifest.tsv").read_text().splitlines()[1:]]
    assert len(rows) == 75
    for variant_index, (name, frames, expected, _) in enumerate(rows):
        command = (
            "score",
            f"variants/{name}",
            "--model",
            SAMPLE_MODEL_PATH,
            "--out",
            variant_index,
            "--fps",
            25,
        )
        outcome = vad(*command, status=int(expected == "refuse"))
        assert len(outcome.stderr.splitlines()) in {"refuse": [1], "warn-partial": [1, 2]}.get(
            expected, [0]
        ), name
        if expected == "refuse":
            assert name in outcome.stderr
            continue
        (result,) = vadcli.load_results(str(variant_index))
        index, times, scores = result.scores
        assert bool(result.manifest.gaps) == (expected == "warn-partial"), name
        with find_clips([result.manifest.source])[0][0].open(25) as reader:
            decoded_indices = {frame.index for frame in reader}
        assert not frames or len(decoded_indices) == int(frames), name
        assert set(index.tolist()) <= decoded_indices, name
        assert expected == "warn-partial" or len(index) == len(decoded_indices), name
        assert len(read_video(result.folder / "overlay.mp4")[1]) == len(decoded_indices), name
        expected_times = {
            "variable_rate": np.where(index < 24, index, 3 * index - 48) / 25,
            "dropped": np.where(index < 10, index, index + 5) / 25,
            "interlaced": index / 12.5,
        }
        # ffmpeg rounds some times of the variable-rate files down by a tick as it writes them.
        tolerance_s = 0.041 if name.startswith("variable_rate") else 0.002
        assert times == pytest.approx(
            expected_times.get(Path(name).stem, index / 25), abs=tolerance_s
        ), name
        if expected != "warn-partial" and Path(name).stem not in expected_times:
            difference = np.abs(scores - reference.scores.score[48 - len(scores) :]).mean()
            assert difference <= (0.001 if expected == "same" else 0.15), name


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", X264), ("a.ts", X264), ("b.mp4", X265), ("b.mkv", X265)]
)
def test_corruption_preserves_frame_indices_and_causes_no_event(name, codec):
    run_ffmpeg("-i", get_sample_path("quiet"), *codec, name)
    reference_frames = [frame.to_gray(Size(90, 60)) for frame in read_video(name)[1]]
    with av.open(name) as container:
        packet_offsets = [packet.pos for packet in container.demux() if packet.size]
    content = bytearray(Path(name).read_bytes())
    start, end = packet_offsets[65] + 40, packet_offsets[72]
    if (end - packet_offsets[65]) % (16 * 188) == 0:  # MPEG-TS counts its packets modulo 16
        end = packet_offsets[73]
    content[start:end] = bytes(end - start)
    Path(name).write_bytes(content)

    reader, frames = read_video(name)
    assert 130 < len(frames) < 160 == reader.frame_count
    assert all(frame.time == pytest.approx(frame.index / 10) for frame in frames)
    assert all(
        np.array_equal(frame.to_gray(Size(90, 60)), reference_frames[frame.index])
        for frame in frames
        if frame.is_undamaged
    )
    (result,) = vadcli.score(name, SAMPLE_MODEL_PATH, overlay=False)
    assert result.events == []
    assert 5.5 < result.manifest.gaps[0].start_s < 7 < result.manifest.gaps[-1].end_s <= 8


def test_video_stream_is_found_among_audio_and_data_streams():
    audio_input = ("-f", "lavfi", "-t", 14, "-i", "anullsrc")
    map_options = (
        "-map",
        "1",
        "-map",
        "0",
        "-map",
        "1",
        "-c:v",
        "copy",
        "-timecode",
        "01:00:00:00",
    )
    run_ffmpeg("-i", get_sample_path("runner"), *audio_input, *map_options, "action.mp4")
    with av.open("action.mp4") as container:
        assert [stream.type for stream in container.streams] == ["audio", "video", "audio", "data"]
    reader, frames = read_video("action.mp4")
    assert (len(frames), reader.gaps) == (140, [])


def test_timestamps_override_a_wrong_header_frame_rate():
    times = np.round(np.arange(60) / 15, 2)
    write_video(Path("wrong_rate.mkv"), read_sample_frames("quiet")[:60], 100, times)
    reader, frames = read_video("wrong_rate.mkv")
    assert [frame.time for frame in frames] == pytest.approx(times, abs=0.001)
    assert (frames[-1].index, reader.gaps) == (59, [])


def test_pause_in_recording_is_a_gap_and_causes_no_event(caplog):
    indices = np.r_[0:60, 110:160]
    write_video(Path("paused.mp4"), read_sample_frames("quiet")[indices], 10, indices / 10)
    (result,) = vadcli.score("paused.mp4", SAMPLE_MODEL_PATH, overlay=False)
    assert "no frames at 0:00:05.9-0:00:11.0" in caplog.text
    assert result.events == []


def test_concatenated_files_have_continuous_times_and_no_event():
    for name, offset_s in (("quiet", 3600), ("day1", 0)):
        run_ffmpeg(
            "-i", get_sample_path(name), "-t", 6, *X264, "-output_ts_offset", offset_s, f"{name}.ts"
        )
    Path("joined.ts").write_bytes(Path("quiet.ts").read_bytes() + Path("day1.ts").read_bytes())
    (result,) = vadcli.score("joined.ts", SAMPLE_MODEL_PATH, overlay=False)
    frames = read_video("joined.ts")[1]
    assert [frame.time for frame in frames] == pytest.approx(np.arange(120) / 10)
    assert result.scores.time_s == pytest.approx(result.scores.frame / 10)
    for index in set(range(120)) - set(result.scores.frame.tolist()):
        assert any(gap.start_s <= index / 10 <= gap.end_s for gap in result.manifest.gaps)
    assert result.events == []


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.mkv"])
def test_seeking_returns_undamaged_frames(name):
    run_ffmpeg("-i", get_sample_path("quiet"), *X264, name)
    reference_frames = read_video(name)[1]
    with open_video(Path(name)) as reader:
        frames = list(reader.seek_frames(11.1))
    assert 4 <= frames[0].time <= 11.1
    for frame, original in zip(frames[::-1], reference_frames[::-1], strict=False):
        assert frame.time == pytest.approx(original.time)
        assert np.array_equal(frame.to_gray(Size(90, 60)), original.to_gray(Size(90, 60)))


def test_8k_is_read_and_size_over_the_limit_is_rejected():
    for name, size in (("8k.avi", (7680, 4320)), ("huge.avi", (9000, 9000))):
        Image.new("L", size, 90).save("frame.jpg")
        run_ffmpeg("-loop", 1, "-i", "frame.jpg", "-frames:v", 2, "-c", "copy", name)
    assert read_video("8k.avi")[0].size == (7680, 4320)
    with pytest.raises(VadError, match="over the limit"):
        read_video("huge.avi")


def test_elementary_stream_uses_the_fps_option():
    run_ffmpeg("-i", get_sample_path("quiet"), "-frames:v", 20, "elementary.mjpeg")
    (result,) = vadcli.score("elementary.mjpeg", SAMPLE_MODEL_PATH, overlay=False, fps=8)
    assert result.scores.time_s == pytest.approx(np.arange(20) / 8)


@pytest.mark.parametrize("name", ["a.mkv", "a.flv", "a.ts", "a.mp4"])
def test_constant_timestamps_fall_back_to_the_header_frame_rate(name):
    run_ffmpeg(
        "-i", get_sample_path("quiet"), "-t", 5, *X264, "-bf", 0, "-bsf:v", "setts=ts=0", name
    )
    (result,) = vadcli.score(name, SAMPLE_MODEL_PATH)
    assert result.scores.time_s == pytest.approx(np.arange(50) / 10, abs=0.002)
    assert len(read_video(result.folder / "overlay.mp4")[1]) == 50


def test_non_utf8_metadata_is_read_without_a_warning():
    run_ffmpeg("-i", get_sample_path("quiet"), "-t", 1, *X264, "-metadata", "title=XXXX", "a.mp4")
    Path("a.mp4").write_bytes(Path("a.mp4").read_bytes().replace(b"XXXX", b"\xe9\xff\xe9\xff"))
    command = [*VAD_COMMAND, "score", "a.mp4", "--model", SAMPLE_MODEL_PATH, "--no-overlay"]
    outcome = subprocess.run(command, capture_output=True)
    assert (outcome.returncode, outcome.stderr) == (0, b"")


def test_text_file_is_rejected():
    shutil.copy(__file__, "notes.txt")
    with pytest.raises(VadError, match=r"notes\.txt: contains no video stream"):
        read_video("notes.txt")
