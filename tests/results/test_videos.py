import shutil
from pathlib import Path

import av
import numpy as np
import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, get_sample_path, read_csv_rows, run_ffmpeg


def decode_video(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        return np.array([frame.to_ndarray(format="rgb24") for frame in frames], np.int16), [
            frame.time for frame in frames
        ]


def test_overlay_draws_only_on_the_event(scored_results_directory):
    (source, times), (overlay, overlay_times) = (
        decode_video(get_sample_path("runner")),
        decode_video(scored_results_directory / "runner" / "overlay.mp4"),
    )
    (event,) = vadcli.load_results(scored_results_directory / "runner")[0].events
    assert overlay_times == pytest.approx(times)
    assert overlay.shape[1] > 320
    difference = overlay[:, :320] - source
    assert np.abs(difference[: event.start_frame].mean((0, 1, 2))).max() < 1
    red = difference[..., 0] - difference[..., 1] > 50
    assert red[: event.start_frame].sum((1, 2)).max() < 30
    x, y, width, height = event.box
    assert red[event.box_frame, y - 4 : y + height + 4, x - 4 : x + width + 4].sum() > 200
    assert not red[event.box_frame, :150].any()


def test_a_large_overlay_is_h264_of_at_most_1080_rows():
    run_ffmpeg(
        "-i",
        get_sample_path("quiet"),
        "-frames:v",
        8,
        "-vf",
        "scale=2160:1440",
        "-preset",
        "ultrafast",
        "big.mp4",
    )
    vadcli.score("big.mp4", SAMPLE_MODEL_PATH)
    with av.open("results/big/overlay.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert 1000 < codec.height <= 1080


def test_event_videos_are_padded_and_start_at_the_expected_frame():
    Path("list.txt").write_text(
        "".join(
            f"file '{get_sample_path(name)}'\n" for name in ("quiet", "runner", "quiet", "cyclist")
        )
    )
    run_ffmpeg("-f", "concat", "-safe", 0, "-i", "list.txt", "-c", "copy", "long.mp4")
    (result,) = vadcli.score("long.mp4", SAMPLE_MODEL_PATH, overlay=False, clips=True, padding=1)
    source = decode_video("long.mp4")[0][:, ::2, ::2]
    assert len(result.events) == 2
    for event_number, event in enumerate(result.events, 1):
        clip, _ = decode_video(f"results/long/events/{event_number:04d}.mp4")
        assert len(clip) == event.end_frame - event.start_frame + 21
        assert (
            np.abs(source - clip[0, :320:2, ::2]).mean((1, 2, 3)).argmin() == event.start_frame - 10
        )
        assert Path(f"results/long/events/{event_number:04d}.jpg").exists()


def test_new_rules_need_no_model_and_equal_rescoring(vad, scored_results_directory):
    shutil.copytree(scored_results_directory / "runner", "results/runner")
    rules = ("--threshold", 0.6, "--merge-gap", 0.3)
    vad("events", *rules)
    vad(
        "score",
        get_sample_path("runner"),
        "--model",
        SAMPLE_MODEL_PATH,
        "--out",
        "rescored",
        "--no-overlay",
        *rules,
    )
    for name in ("scores.csv", "events.csv"):
        assert (
            read_csv_rows(f"results/runner/{name}")
            == read_csv_rows(f"rescored/runner/{name}")
            != read_csv_rows(scored_results_directory / "runner" / name)
        )
    assert (
        Path("results/runner/overlay.mp4").read_bytes()
        != (scored_results_directory / "runner" / "overlay.mp4").read_bytes()
    )


def test_event_video_has_a_maximum_duration_and_keeps_its_thumbnail(monkeypatch):
    monkeypatch.setattr("vadcli.results.clip_ranges.MAX_CLIP_DURATION_S", 1)
    (result,) = vadcli.score(
        get_sample_path("runner"), SAMPLE_MODEL_PATH, overlay=False, clips=True
    )
    with av.open(result.folder / "events/0001.mp4") as video:
        assert video.duration / 1e6 == pytest.approx(1, abs=0.15)
    assert (result.folder / "events/0001.jpg").exists()
