"""Consecutive files give the results of one long file, whatever was scored before."""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import av
import numpy as np
import pytest

import vadcli
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    get_sample_path,
    read_csv_rows,
    run_ffmpeg,
    split_sample,
)
from vadcli.api import score_files
from vadcli.models.model import load_model
from vadcli.results.recordings import find_recording_gaps, merge_event_segments
from vadcli.video.clips import Clip

SCORE_OPTIONS = ("--model", SAMPLE_MODEL_PATH, "--no-overlay")
pytestmark = pytest.mark.usefixtures("berlin_time_zone")


def make_timestamped_paths(
    duration_s, start="2026-03-14 21:30:00", path_format="yard/%Y-%m-%d/%H-%M-%S.mp4"
):
    first = datetime.fromisoformat(start)
    return [(first + timedelta(seconds=duration_s * n)).strftime(path_format) for n in range(20)]


def make_numbered_paths(_duration_s):
    return [f"yard/part{index}.mp4" for index in range(20)]


def score_videos(path="yard", out="results", **options):
    return vadcli.score(path, SAMPLE_MODEL_PATH, out, overlay=False, **options)


def read_tables(root):
    return {path.relative_to(root): path.read_text() for path in Path(root).rglob("*.csv")}


@pytest.mark.parametrize(
    ("name", "duration_s", "make_paths"),
    [("bag", 10, make_numbered_paths), ("cyclist", 2, make_timestamped_paths)],
)
def test_split_recording_has_the_events_of_the_unsplit_video(name, duration_s, make_paths):
    split_sample(name, make_paths(duration_s), duration_s, crf="0")
    (unsplit,) = score_videos(split_sample(name, ["unsplit.mp4"], 60, crf="0"), "unsplit")
    results = score_videos(clips=True)
    (event,), (expected,) = merge_event_segments(results), unsplit.events
    first = event.segments[0]
    start = results.index(first.result) * duration_s + first.event.start_s
    assert (start, event.duration_s) == pytest.approx(
        (expected.start_s, expected.end_s - expected.start_s), abs=0.45
    )
    assert (
        len(event.segments) == (expected.end_s // duration_s - expected.start_s // duration_s) + 1
    )
    assert {row["reason"] for r in results for row in read_csv_rows(r.folder / "events.csv")} == {
        expected.reason
    }
    flags = np.concatenate([result.scores.score for result in results]) >= 1
    assert np.mean(flags == (unsplit.scores.score >= 1)) > 0.96
    assert [result.scores.frame[0] for result in results] == [0] * len(results)
    (video,) = Path("results").rglob("*.mp4")
    with av.open(video) as container:
        clip_duration_s = min(start + event.duration_s + 2, unsplit.duration_s) - max(start - 2, 0)
        assert container.duration / 1e6 == pytest.approx(clip_duration_s, abs=0.25)
    assert len(merge_event_segments(vadcli.recut(threshold=1.1))) == 1
    assert len(list(Path("results").rglob("*.mp4"))) == 1


def test_appending_files_gives_the_same_results_and_reads_only_the_new_file(monkeypatch):
    paths = split_sample("cyclist", make_timestamped_paths(3), 3)
    score_videos(out="single_run")
    opened_sources, open_clip = [], Clip.open
    for path in paths:
        opened_sources.clear()
        with monkeypatch.context() as patch:
            patch.setattr(
                Clip,
                "open",
                lambda c, *a: opened_sources.append(c.absolute_path) or open_clip(c, *a),
            )
            score_videos(path)
    assert set(opened_sources) == {paths[-1].absolute()}
    assert read_tables("results") == read_tables("single_run")
    for checkpoint_path in Path("results/.vad").glob("*.checkpoint"):
        checkpoint_path.write_bytes(b"damaged")
    shutil.rmtree(score_videos(paths[2])[0].folder)
    assert [result.is_reused for result in score_videos()] == [path != paths[2] for path in paths]
    assert read_tables("results") == read_tables("single_run")


def test_event_spans_the_chunks_of_two_workers(monkeypatch):
    split_sample(
        "cyclist", make_timestamped_paths(3, "2026-03-14 20:59:54"), 3
    )  # a chunk ends at 20:00 UTC
    serial_results = score_videos(out="serial")
    monkeypatch.setattr("vadcli.processes._MIN_COST_PER_WORKER", 1)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.delattr("vadcli.api.score_files._store_result")  # only workers can score
    score_videos()
    assert read_tables("results") == read_tables("serial")
    (event,) = merge_event_segments(serial_results)
    assert {part.event.start_time.hour for part in event.segments} == {20, 21}


def test_events_have_a_clock_time(vad):
    shutil.copy(get_sample_path("runner"), "Porch-2026-03-14-21-30-00.mp4")
    assert "2026-03-14 21:30:04" in vad("score", ".", *SCORE_OPTIONS).stdout
    assert "2026-03-14 22:30:04" in vad("score", ".", *SCORE_OPTIONS, "--utc").stdout
    vad("score", ".", *SCORE_OPTIONS, "--start-time", "2026-07-01 08:00")
    (row,) = read_csv_rows("results/Porch-2026-03-14-21-30-00/events.csv")
    assert datetime.fromisoformat(row["start_time"]) == datetime.fromisoformat(
        "2026-07-01T08:00+02:00"
    ) + timedelta(seconds=float(row["start_s"]))


def test_gaps_are_reported_and_an_unfinished_file_is_scored_by_the_next_run(vad):
    paths = split_sample("quiet", make_timestamped_paths(3), 3)[:6]
    paths[1].unlink()
    content = paths[-1].read_bytes()
    paths[-1].write_bytes(content[: len(content) // 2])
    result = vad("score", "yard", *SCORE_OPTIONS)
    assert "a gap from 2026-03-14 21:30:03 to 2026-03-14 21:30:06" in result.stderr
    assert "not finished yet" in result.stderr

    def get_gap_causes():
        return [
            gap.cause
            for gap in find_recording_gaps(Path("results"), vadcli.load_results("results"))
        ]

    assert get_gap_causes() == ["no video", "21-30-15.mp4 was not finished"]
    paths[-1].write_bytes(content)
    paths[1].write_text("no video")
    assert "21-30-03.mp4" in vad("score", "yard", *SCORE_OPTIONS, status=1).stderr
    assert get_gap_causes() == ["21-30-03.mp4 could not be read"]


def test_result_names_do_not_depend_on_scoring_order():
    paths = [f"{camera}/2027-01-0{day}/03-15-00.mp4" for camera in ("a", "b") for day in (1, 2)]
    for path in paths:
        split_sample("quiet", [path], 1)
    for out, order in (("forward", paths), ("reverse", paths[::-1])):
        assert [score_videos(path, out)[0].clip for path in order] == [path[:-4] for path in order]


def test_since_until_and_exclude_select_video(vad):
    split_sample("runner", make_timestamped_paths(5), 5)
    first, second = score_videos(since="2026-03-14 21:30:03", until="2026-03-14 21:30:07")
    assert (first.scores.frame[0], first.scores.time_s[0], second.scores.frame[-1]) == (30, 3, 19)
    assert [len(result.scores.frame) for result in score_videos(exclude=["*-10.mp4"])] == [50, 50]
    assert all(result.is_reused for result in score_videos(since=1, until=2, exclude=["*-10.*"]))
    assert score_videos(out="end", since="2026-03-14 21:30:04.95")[0].scores.frame.tolist() == [49]
    assert (
        "no video lies" in vad("score", "yard", *SCORE_OPTIONS, "--since", "12h", status=1).stderr
    )
    unknown = vad("score", get_sample_path("quiet"), *SCORE_OPTIONS, "--since", "12h", status=2)
    assert "has no clock time" in unknown.stderr


def test_training_concatenates_short_files_and_honors_the_time_range():
    split_sample("day1", [f"yard/{index}.mp4" for index in range(50)], 0.4)
    options = {"backbone": "none", "steps": 5, "overwrite": True}
    assert vadcli.train("yard", **options).training_amount == pytest.approx(20, abs=1)
    assert vadcli.train(
        get_sample_path("day1"), since=25, until="0:00:45", **options
    ).training_amount == pytest.approx(20, abs=1)


def test_long_input_gets_only_event_clips_and_a_notice(vad, monkeypatch):
    monkeypatch.setattr("vadcli.api.score._MAX_OVERLAY_DURATION_S", 10)
    lines = vad(
        "score", get_sample_path("runner"), "--model", SAMPLE_MODEL_PATH
    ).stdout.splitlines()
    assert "--overlay renders all" in lines[1]
    assert [path.name for path in Path("results").rglob("*.mp4")] == ["0001.mp4"]


def test_files_that_already_have_results_are_no_gap(vad):
    first, _, last = split_sample("quiet", make_timestamped_paths(3), 3)[:3]
    vad("score", "yard", *SCORE_OPTIONS)
    assert "gap" not in vad("score", first, last, *SCORE_OPTIONS).stderr


def test_nightly_updates_learn_video_once_and_keep_its_results(vad):
    split_sample("bag", make_timestamped_paths(60), 60)
    before = score_videos()[0].events
    update = ("train", "--from", "m", "--model", "m", "--overwrite", "--normal", "yard")
    shutil.copy(SAMPLE_MODEL_PATH, "m")
    assert "Learned 8 s" in vad(*update, "--until", 8).stdout
    assert "Skipped 8 s" in vad(*update).stdout
    learned_duration_s = load_model("m").history.duration_s
    assert "Learned" not in vad(*update).stdout
    assert load_model("m").history.duration_s == learned_duration_s

    assert (
        "Kept the results of 1 clip" in vad("score", "yard", "--model", "m", "--no-overlay").stdout
    )
    assert vadcli.load_results("results")[0].events == before != []
    assert vadcli.score("yard", "m", "rescored", overlay=False)[0].events == []


def test_update_excludes_a_file_with_a_fogged_lens():
    good, fogged = make_timestamped_paths(60)[:2]
    split_sample("quiet", [good], 60)
    run_ffmpeg("-i", good, "-t", 2.5, "-vf", "vflip,gblur=8", fogged)
    assert [doubt.path for doubt in vadcli.update(SAMPLE_MODEL_PATH, "yard", "updated").doubts] == [
        Path(fogged)
    ]


def test_finalized_matroska_file_is_not_a_replaced_source():
    run_ffmpeg("-i", get_sample_path("runner"), "-c", "copy", "complete.mkv")
    content = Path("complete.mkv").read_bytes()
    unfinished_content = content[: len(content) // 2].replace(
        b"Lavf", b"None", 1
    )  # the header is written last
    Path("night.mkv").write_bytes(unfinished_content)
    (before,) = score_videos("night.mkv")
    Path("night.mkv").write_bytes(content)
    (after,) = score_videos("night.mkv")
    assert not after.manifest.is_source_replaced
    assert before.manifest.video_ids[0] in after.manifest.video_ids


@pytest.fixture
def recording():
    """Five 2 s files of the cyclist, whose event spans several, scored into `single_run`."""
    paths = split_sample("cyclist", make_timestamped_paths(2)[:5], 2)
    (event,) = merge_event_segments(score_videos(out="single_run"))
    assert len(event.segments) > 1
    return paths


def assert_converged():
    assert read_tables("results") == read_tables("single_run")
    contexts, expected_contexts = (
        [(r.manifest.context_s, r.manifest.lookahead_s) for r in vadcli.load_results(root)]
        for root in ("results", "single_run")
    )
    assert contexts == expected_contexts
    assert all(result.is_reused for result in score_videos())


def score_with_failed_write(failing_path):
    write_tables = score_files.write_tables

    def write_or_fail(directory, rows, manifest):
        if manifest.source == str(failing_path.absolute()):
            raise OSError("No space left on device")
        return write_tables(directory, rows, manifest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(score_files, "write_tables", write_or_fail)
        with pytest.raises(vadcli.IncompleteError, match="No space left"):
            score_videos()


@pytest.mark.parametrize("order", [(4, 3, 2, 1, 0), (0, 1, 3, 4, 2)], ids=["reverse", "late"])
def test_scoring_order_does_not_change_results(recording, order):
    for index in order:
        assert len(score_videos(recording[index])) == 1
    assert_converged()
    manifests = [result.manifest for result in vadcli.load_results("results")]
    assert [manifest.context_s for manifest in manifests] == pytest.approx([0, 2, 4, 6, 8])
    assert [manifest.lookahead_s for manifest in manifests] == [4.4, 4.4, 4, 2, 0]


def test_late_file_rescores_results_after_the_time_range_and_keeps_their_overlays(recording):
    vadcli.score(recording[1:], SAMPLE_MODEL_PATH)
    score_videos(recording[0], until="2026-03-14 21:30:02")
    assert len(list(Path("results").rglob("overlay.mp4"))) == 4
    assert_converged()


def test_rerun_after_a_failed_write_converges(recording):
    score_with_failed_write(recording[2])
    assert [result.is_reused for result in score_videos()] == [True, True, False, False, False]
    assert_converged()


def test_changed_file_invalidates_its_successors_even_if_their_write_fails(recording):
    content = recording[1].read_bytes()
    shutil.copy(recording[3], recording[1])
    score_videos()
    recording[1].write_bytes(content)
    score_with_failed_write(recording[4])
    assert [result.is_reused for result in score_videos()] == [True, True, True, True, False]
    assert_converged()


def test_deleted_files_cause_no_rescoring(recording):
    recording[0].unlink()
    recording[3].unlink()
    assert [result.is_reused for result in score_videos(out="single_run")] == [True] * 3


def test_changed_file_invalidates_only_results_within_the_context(recording, monkeypatch):
    monkeypatch.setattr("vadcli.api.schedule.CONTEXT_S", 3)
    score_videos()
    shutil.copy(recording[3], recording[0])
    assert [result.is_reused for result in score_videos()] == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("start", "expected_reused"),
    [("21:30:00", [False] * 5), ("20:59:58", [False, False, False, True, True])],
    ids=["within a chunk", "at the end of a chunk"],
)
def test_late_file_invalidates_only_its_chunk_and_its_context(monkeypatch, start, expected_reused):
    monkeypatch.setattr("vadcli.api.schedule.CONTEXT_S", 3)
    paths = split_sample("cyclist", make_timestamped_paths(2, f"2026-03-14 {start}")[:5], 2)
    score_videos(paths[1:])
    assert [result.is_reused for result in score_videos()] == expected_reused


@pytest.mark.parametrize("damage", [{"duration_s": None}, {"frame_count": 0}], ids=str)
def test_damaged_manifest_does_not_affect_other_clips(vad, recording, damage):
    directory = vadcli.load_results("single_run")[1].folder
    manifest_path = directory / "manifest.vad.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | damage))
    result = vad("score", "yard", "--out", "single_run", *SCORE_OPTIONS, status=1)
    (error,) = (line for line in result.stderr.splitlines() if line.startswith("error"))
    assert str(manifest_path) in error
    assert next(iter(damage)) in error
    assert result.stdout.count("already scored") == 4
