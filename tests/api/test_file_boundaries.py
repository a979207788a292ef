"""Losslessly cut video has exactly the scores and events of the uncut video."""

import shutil
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import vadcli
from benchmarks.common import write_video
from tests.helpers import SAMPLE_MODEL_PATH, read_sample_rgb
from vadcli.api import chunk_scorer, score_files
from vadcli.errors import VadError
from vadcli.results.recordings import merge_event_segments
from vadcli.video.clips import Clip

BOUNDARY_FRAMES = (0, 33, 61, 70, 97, 120)
"""At 10 fps, most cuts split a sampling step, and one file is shorter than the scorer's delay."""
START_TIME = datetime(2026, 3, 14, 21, 30)
pytestmark = pytest.mark.usefixtures("berlin_time_zone")


def write_files(directory, frames, boundary_frames, fps=10, start_time=START_TIME):
    return [
        write_video(
            Path(directory, f"{start_time + timedelta(seconds=first / fps):%Y%m%d_%H%M%S}.mp4"),
            frames[first:stop],
            fps,
            crf="0",
        )
        for first, stop in pairwise(boundary_frames)
    ]


def score_videos(paths, out="results", **options):
    return vadcli.score(paths, SAMPLE_MODEL_PATH, out, **{"overlay": False} | options)


def read_tables(root):
    return {path.relative_to(root): path.read_text() for path in Path(root).rglob("*.csv")}


def summarize_events(results):
    offsets = dict(
        zip(results, np.cumsum([0, *(r.manifest.frame_count for r in results)]), strict=False)
    )
    return sorted(
        (
            offsets[event.segments[0].result] + event.segments[0].event.start_frame,
            offsets[event.segments[-1].result] + event.segments[-1].event.end_frame,
            event.segments[0].event.reason,
            event.peak_segment.event.peak_score,
        )
        for event in merge_event_segments(results)
    )


def assert_same_as_uncut(uncut_root, root="results"):
    (expected,), results = vadcli.load_results(uncut_root), vadcli.load_results(root)
    scores = np.concatenate([result.scores.score for result in results])
    np.testing.assert_allclose(scores, expected.scores.score, atol=1e-4)
    assert summarize_events(results) == summarize_events([expected]) != []


@pytest.fixture(scope="module")
def source_directory(build_shared_directory):
    def write_recordings(directory):
        frames = read_sample_rgb("cyclist")
        write_files(directory / "cut", frames, BOUNDARY_FRAMES)
        score_videos(write_files(directory / "uncut", frames, (0, 120)), directory / "expected")

    return build_shared_directory("file-boundaries", write_recordings)


@pytest.fixture
def paths(source_directory):
    return sorted(shutil.copytree(source_directory / "cut", Path("yard")).iterdir())


@pytest.fixture
def uncut_root(source_directory):
    return source_directory / "expected"


def test_files_scored_at_once_match_the_uncut_video(paths, uncut_root):
    score_videos(paths)
    assert_same_as_uncut(uncut_root)


@pytest.mark.parametrize("checkpoint", ["intact", "deleted", "damaged"])
def test_files_scored_in_order_match_the_uncut_video(paths, uncut_root, checkpoint):
    for path in paths:
        score_videos(path)
        for checkpoint_path in Path("results/.vad").glob("*.checkpoint"):
            if checkpoint == "deleted":
                checkpoint_path.unlink()
            elif checkpoint == "damaged":
                checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-1] + b"?")
    assert_same_as_uncut(uncut_root)


@pytest.mark.parametrize("order", [(4, 3, 2, 1, 0), (0, 3, 4, 1, 2)], ids=["reverse", "late"])
def test_files_scored_out_of_order_match_the_uncut_video(paths, uncut_root, order):
    for index in order:
        score_videos(paths[index])
    assert_same_as_uncut(uncut_root)


def test_time_range_does_not_change_the_sampled_frames(paths, uncut_root):
    score_videos(paths[:3])
    score_videos(paths, since=START_TIME + timedelta(seconds=7))
    assert_same_as_uncut(uncut_root)


def test_replaced_tail_respects_the_roi(paths):
    options = {"ignore": [(0, 0, 240, 320)]}
    score_videos(paths, "single_run", **options)
    for path in paths:
        score_videos(path, **options)
    assert read_tables("results") == read_tables("single_run")


def test_chunk_boundary_is_independent_of_arrival_and_worker_count(monkeypatch):
    start_time = datetime(2026, 3, 14, 20, 59, 54)  # a chunk ends at 20:00 UTC
    paths = write_files("yard", read_sample_rgb("cyclist"), (0, 33, 61, 97, 120), 10, start_time)
    score_videos(paths, "serial", workers=1)
    for path in paths:
        score_videos(path)
    assert read_tables("results") == read_tables("serial")
    monkeypatch.setattr("vadcli.processes._MIN_COST_PER_WORKER", 1)
    monkeypatch.delattr(score_files, "_store_result")  # only workers can score
    score_videos(paths, "parallel", workers=2)
    assert read_tables("parallel") == read_tables("serial")


def test_lookahead_suffices_for_a_slow_camera():
    frames = read_sample_rgb("cyclist")[::4]
    score_videos(write_files("uncut", frames, (0, 30), fps=0.25), "expected")
    for path in write_files("yard", frames, (0, 13, 19, 30), fps=0.25):
        score_videos(path)
    (expected,), results = vadcli.load_results("expected"), vadcli.load_results("results")
    scores = np.concatenate([result.scores.score for result in results])
    np.testing.assert_allclose(scores, expected.scores.score, atol=1e-4)
    assert results[0].manifest.lookahead_s > 2 * 4


def test_new_file_is_the_only_one_read_and_unchanged_events_keep_their_media(paths, monkeypatch):
    score_videos(paths[:4], overlay=True, threshold=50)
    overlays = {path: path.stat().st_mtime_ns for path in Path("results").rglob("overlay.mp4")}
    (checkpoint_path,) = Path("results/.vad").glob("*.checkpoint")
    checkpoint_path.with_suffix(".bookmark").write_bytes(b"pickle")
    opened_sources, open_clip = set(), Clip.open
    monkeypatch.setattr(
        Clip, "open", lambda c, *a: opened_sources.add(c.absolute_path) or open_clip(c, *a)
    )
    score_videos(paths[4])
    assert opened_sources == {paths[4].absolute()}
    assert [path.stat().st_mtime_ns for path in overlays] == list(overlays.values())
    assert len(overlays) == 4
    assert not checkpoint_path.with_suffix(".bookmark").exists()


@pytest.mark.parametrize("frame_count", [0, 3], ids=["on open", "while decoding"])
def test_read_error_fails_only_its_own_file(paths, uncut_root, frame_count):
    def read_frames(reader):
        for frame in iterate_reader(reader):
            if frame_count and frame.index == BOUNDARY_FRAMES[2] + frame_count:
                raise VadError(f"{paths[2]}: unreadable")
            yield frame

    def open_or_fail(clip, *arguments):
        if is_scoring and not frame_count and clip.absolute_path == paths[2].absolute():
            raise VadError(f"{paths[2]}: unreadable")
        return open_clip(clip, *arguments)

    def score_chunk(*arguments):
        is_scoring.append(True)
        return score_files.score_chunk(*arguments)

    iterate_reader, open_clip, is_scoring = chunk_scorer.VideoChunkReader.__iter__, Clip.open, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunk_scorer.VideoChunkReader, "__iter__", read_frames)
        patch.setattr(Clip, "open", open_or_fail)
        patch.setattr("vadcli.api.schedule.score_chunk", score_chunk)
        with pytest.raises(vadcli.IncompleteError, match=f"{paths[2].name}: unreadable") as raised:
            score_videos(paths, workers=1)
    assert [result.clip for result in raised.value.done] == [
        path.stem for path in paths if path != paths[2]
    ]
    score_videos(paths)
    assert_same_as_uncut(uncut_root)
