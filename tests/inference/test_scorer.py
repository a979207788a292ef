"""Scores depend only on the recent frames, and not on how the work is divided."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.helpers import SAMPLE_MODEL_PATH, read_sample_rgb
from tests.preprocessing.synthetic import make_frames
from vadcli.inference.checkpoint import load_checkpoint, save_checkpoint
from vadcli.inference.scorer import CONTEXT_S, Scorer
from vadcli.models.model import load_model

TOLERANCE = 1 / 200
"""Just over one quantization step, which the rounding in batched matrix products can cause."""
DAMAGED_INDICES = [0, 58, 59, 60, 170, 229]
CHECKPOINT = Path("checkpoint")


@pytest.fixture(scope="module")
def model():
    return load_model(SAMPLE_MODEL_PATH)


@pytest.fixture(scope="module")
def frames():
    """23 s with a runner, an idle interval, a discontinuity, a bag and damaged frames."""
    runner = read_sample_rgb("runner")
    frames = make_frames([*runner[:90], *[runner[89]] * 60, *read_sample_rgb("bag")[-80:]])
    frames[150].follows_discontinuity = True
    for index in DAMAGED_INDICES:
        frames[index].is_undamaged = False
    return frames


@pytest.fixture(scope="module")
def expected(model, frames):
    rows = score_all(Scorer(model), frames)
    assert min(max(row.score for row in part) for part in (rows[:90], rows[150:])) > 1
    return rows


def score_all(scorer, frames, threads=1):
    return [*scorer.score(frames, threads), *scorer.finish()]


def assert_same_scores(rows, expected_rows, tolerance=TOLERANCE):
    assert [row[:2] for row in rows] == [row[:2] for row in expected_rows]
    assert [row.score for row in rows] == pytest.approx(
        [row.score for row in expected_rows], abs=tolerance
    )
    maps, expected_maps = (
        np.array([row.anomaly_map.maps.max(0) for row in part if row.anomaly_map])
        for part in (rows, expected_rows)
    )
    np.testing.assert_allclose(maps, expected_maps, atol=tolerance, rtol=0)


def test_every_frame_is_returned_in_order_and_damaged_frames_have_no_map(frames, expected):
    assert [row.frame for row in expected] == list(range(len(frames)))
    unscored = {row.frame: row.score for row in expected if row.anomaly_map is None}
    assert unscored == dict.fromkeys(DAMAGED_INDICES, 0)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 6])
@pytest.mark.parametrize("is_undamaged", [True, False])
def test_very_short_input_is_scored(model, count, is_undamaged):
    frames = make_frames(read_sample_rgb("quiet")[:count])
    rows = score_all(Scorer(model), [replace(frame, is_undamaged=is_undamaged) for frame in frames])
    assert [row.frame for row in rows] == list(range(count))
    assert all(row.score < 1 and bool(row.anomaly_map) == is_undamaged for row in rows)


@pytest.mark.parametrize("batch_size", [1, 7, 64, 1000])
def test_scores_are_independent_of_the_batch_size(model, frames, expected, batch_size):
    scorer = Scorer(model, batch_size)
    rows = [row for frame in frames for row in scorer.add(frame)]
    assert_same_scores(rows + scorer.finish(), expected)


@pytest.mark.parametrize("threads", [2, 4])
def test_scores_are_independent_of_the_thread_count(model, frames, expected, threads):
    assert_same_scores(score_all(Scorer(model), frames, threads), expected, tolerance=0)


@pytest.mark.parametrize("splits", [[0, 1, 2, 47, 59, 61, 123, 150, 229], range(11, 230, 11)])
def test_scores_are_independent_of_checkpoint_positions(model, frames, expected, splits):
    rows, scorer = [], Scorer(model)
    for start, end in pairwise([0, *splits, len(frames)]):
        rows += scorer.score(frames[start:end])
        assert len(rows) + len(scorer.peek_remaining()) == end
        save_checkpoint(CHECKPOINT, "key", scorer.states)
        scorer = Scorer(model, states=load_checkpoint(CHECKPOINT, "key"))
    assert_same_scores(rows + scorer.finish(), expected)


@pytest.mark.parametrize("dropped", [(), (44, 46, 47, 52, 58, 59)])
def test_score_depends_on_at_most_two_seconds_of_later_video(model, dropped):
    frames = [x for x in make_frames(read_sample_rgb("runner")[:81]) if x.index not in dropped]
    expected_scores = [row.score for row in score_all(Scorer(model), frames)]
    for last_index in (58, 61, 65, 70):
        rows = score_all(Scorer(model), [frame for frame in frames if frame.index <= last_index])
        scores = [row.score for row in rows if row.frame <= last_index - 20]
        assert scores == pytest.approx(expected_scores[: len(scores)], abs=TOLERANCE)


def test_video_older_than_the_context_affects_neither_scores_nor_state_size(model):
    """A bag lies in view from second 20, so whether it is persistent depends on the history."""
    fps, bag, runner = 5, read_sample_rgb("bag"), read_sample_rgb("runner")
    context_start, context_count = 77, round(CONTEXT_S * fps)
    frames = make_frames(runner[np.minimum(np.arange(0, 200, 2), 139)], fps)
    (static,) = make_frames(bag[-1:])
    end = context_start + context_count
    frames += [replace(static, index=index, time=index / fps) for index in range(100, end)]
    frames += make_frames([*bag[:-40:-2], *runner[40:80:2]], fps, first_index=end)
    scorers, results = [Scorer(model), Scorer(model)], []
    for scorer, first_index in zip(scorers, (0, context_start), strict=True):
        rows = [*scorer.score(frames[first_index:]), *scorer.peek_remaining()]
        results.append([row for row in rows if row.frame >= end])
    assert_same_scores(*results)
    assert results[0][0].anomaly_map.persistent_scores.max() > 1
    sizes = [
        sum(np.asarray(value).nbytes for state in x.states.values() for value in state.values())
        for x in scorers
    ]
    assert sizes[0] == sizes[1]


@pytest.fixture
def checkpoint_content(model, frames):
    scorer = Scorer(model)
    list(scorer.score(frames[:20]))
    save_checkpoint(CHECKPOINT, "key", scorer.states)
    return CHECKPOINT.read_bytes()


def test_damaged_or_foreign_checkpoint_is_ignored(checkpoint_content):
    assert load_checkpoint(CHECKPOINT, "key")
    assert load_checkpoint(CHECKPOINT, "another key") is None
    assert load_checkpoint(Path("missing"), "key") is None
    assert load_checkpoint(Path(), "key") is None
    flipped = bytearray(checkpoint_content)
    flipped[-1000] ^= 1
    contents = {
        "empty": b"",
        "truncated": checkpoint_content[:-1],
        "flipped bit": flipped,
        "renamed tensor": checkpoint_content.replace(b"sampler/tick", b"sampler/tock"),
        "no metadata": safetensors.numpy.save({"x": np.zeros(1)}),
        "model": SAMPLE_MODEL_PATH.read_bytes(),
        "text": b"not a checkpoint",
    }
    for name, content in contents.items():
        CHECKPOINT.write_bytes(content)
        assert load_checkpoint(CHECKPOINT, "key") is None, name


def test_checkpoint_contains_only_numeric_arrays(checkpoint_content):
    """The safetensors format has no pickle, and its reader rejects bytes outside the tensors."""
    tensors = safetensors.numpy.load(checkpoint_content)
    assert {values.dtype.kind for values in tensors.values()} <= set("biuf")
    pickle_header = b"\x80\x05\x95", b"\x80\x04\x95"
    assert not any(values.tobytes().startswith(pickle_header) for values in tensors.values())
