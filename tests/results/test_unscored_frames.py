"""A frame that could not be scored has no row and is not shown as normal."""

from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest

import vadcli
from tests.helpers import get_sample_path, make_scored_frames, read_csv_rows, store_result
from vadcli.arrays import Size
from vadcli.errors import VadError
from vadcli.events.anomaly_map import ScoredFrame
from vadcli.rendering.timeline import ScoreTimelineRenderer, find_unscored_bins
from vadcli.rendering.videos import VideoRenderer
from vadcli.results.clip_ranges import get_overlay_range
from vadcli.results.concatenation import ConcatenatedResults
from vadcli.results.tables import Scores, write_scores
from vadcli.video.clips import Clip


def make_rows(scores):
    """None in `scores` is an unscored frame."""
    rows = make_scored_frames([score or 0 for score in scores])
    return [
        ScoredFrame(row.frame, row.time, 0.0, None) if score is None else row
        for row, score in zip(rows, scores, strict=True)
    ]


@pytest.fixture
def store_scores(monkeypatch):
    monkeypatch.setattr("tests.helpers.make_scored_frames", make_rows)

    def store(scores):
        store_result("results", "/clip.mp4", scores)
        return vadcli.load_results("results")[0]

    return store


def test_write_scores_omits_unscored_frames():
    assert write_scores(Path("scores.csv"), make_rows([None, 0, 2, None, 2, 0]), 1) == (0.2, 0.4)
    assert [row["frame"] for row in read_csv_rows("scores.csv")] == ["1", "2", "4", "5"]


def test_new_rules_keep_zero_scores_and_give_the_same_events(store_scores):
    result = store_scores([None] * 3 + [0] * 5 + [2, 2, None, 2, 2, 2] + [0] * 5)
    (recut_result,) = vadcli.recut(padding=1)
    assert result.scores.frame.tolist() == [*range(3, 10), *range(11, 19)]
    assert recut_result.scores.frame.tolist() == result.scores.frame.tolist()
    assert [(event.start_frame, event.end_frame) for event in recut_result.events] == [(8, 13)]


def test_clip_without_scored_frames_is_an_error(store_scores):
    with pytest.raises(VadError, match=r"clip\.mp4: no frame could be scored"):
        store_scores([None] * 5)
    assert not Path("results/clip").exists()


def test_curve_breaks_only_at_missing_frames():
    frames = np.array([1, 2, 6, 7])
    is_unscored = find_unscored_bins(Scores(frames, frames + 0.1, np.ones(4)), 0, 9, 18)
    assert np.flatnonzero(~is_unscored).tolist() == [2, 3, 4, 12, 13, 14]


def test_overlay_labels_unscored_frames(store_scores, monkeypatch):
    scores = [None] * 2 + [0.5] * 4 + [None] * 3 + [0] * 4 + [None] * 2
    result = store_scores(scores)
    manifest = replace(result.manifest, duration_s=1.5, size=Size(480, 320))
    drawn_scores, draw = [], ScoreTimelineRenderer.draw

    def record_score(self, planes, time, score):
        drawn_scores.append(score)
        draw(self, planes, time, score)

    monkeypatch.setattr(ScoreTimelineRenderer, "draw", record_score)
    with (
        ConcatenatedResults([result]) as results,
        Clip(get_sample_path("quiet")).open(10, 1) as reader,
    ):
        export = get_overlay_range(result.scores, manifest)
        VideoRenderer(result.scores, results, [], manifest).render(reader, [export], Path(), 1)
    assert drawn_scores == scores
    with av.open("overlay.mp4") as video:
        assert len(list(video.decode(video=0))) == len(scores)
