"""A verdict applies only to the reviewed video, and only to the model of its camera."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, get_sample_path, run_ffmpeg
from tests.report.helpers import LEFT, RIGHT, create_result
from vadcli.api import update
from vadcli.evaluation.review import read_review

OUTPUT_MODEL = Path("updated.safetensors")
UPDATE_COMMAND = (
    "train",
    "--from",
    SAMPLE_MODEL_PATH,
    "--model",
    OUTPUT_MODEL,
    "--verdicts",
    "review.csv",
)


def score_video(path, model=SAMPLE_MODEL_PATH, out="results"):
    (result,) = vadcli.score(path, model, out, overlay=False)
    return result


def write_false_verdict(result, with_id):
    """Write review.csv as the report does. Format 1 has no video ID column."""
    event, id_column = result.events[0], ",footage" * with_id
    Path("review.csv").write_text(
        f"clip,start_frame,end_frame,start_s,end_s,verdict{id_column}\n"
        f'"{Path(result.manifest.source).name}",{event.start_frame},{event.end_frame},'
        f"{event.start_s},{event.end_s},false{f',{result.manifest.video_ids[0]}' * with_id}\n"
    )


def get_reviewed_clips(results="results"):
    return [
        reviewed.result.clip for reviewed in read_review("review.csv", vadcli.load_results(results))
    ]


@pytest.mark.parametrize("with_id", [True, False])
def test_verdicts_on_replaced_video_are_rejected(vad, with_id):
    write_false_verdict(score_video(shutil.copy(get_sample_path("lawn"), "night.mp4")), with_id)
    assert get_reviewed_clips() == ["night"]
    shutil.copy(get_sample_path("runner"), "night.mp4")
    score_video("night.mp4", out="new results")
    with pytest.raises(vadcli.VadError, match="a different video"):
        get_reviewed_clips("new results")
    os.utime("night.mp4", (0, 0))  # A camera's clock can be wrong.
    result = score_video("night.mp4")
    (line,) = vad(*UPDATE_COMMAND, status=1).stderr.splitlines()
    assert "a different video" in line
    assert not OUTPUT_MODEL.exists()
    write_false_verdict(result, with_id)
    assert get_reviewed_clips() == ["night"]


def test_verdicts_match_renamed_video():
    write_false_verdict(
        score_video(shutil.copy(get_sample_path("lawn"), "night.mp4")), with_id=True
    )
    Path("night.mp4").rename("monday.mp4")
    shutil.copy(get_sample_path("runner"), "night.mp4")
    vadcli.score(["night.mp4", "monday.mp4"], SAMPLE_MODEL_PATH, overlay=False)
    assert get_reviewed_clips() == ["monday"]


@pytest.fixture
def two_threads():
    """Use several threads, as users do. With one, a missing thread limit would go undetected."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous_count)


@pytest.mark.usefixtures("two_threads")
def test_other_view_is_accepted_only_for_alarms_of_same_model_lineage(vad, monkeypatch):
    run_ffmpeg("-i", get_sample_path("quiet"), "-t", 4, "-vf", "hflip,vflip", "other.mp4")
    other_model = vadcli.update(SAMPLE_MODEL_PATH, model="another.safetensors", threshold=1.1)
    write_false_verdict(score_video("other.mp4", other_model.path), with_id=True)
    assert "not from the same camera" in vad(*UPDATE_COMMAND, status=1).stderr

    thread_counts, apply_feedback = [], update.apply_feedback
    monkeypatch.setattr(
        update,
        "apply_feedback",
        lambda *args: thread_counts.append(torch.get_num_threads()) or apply_feedback(*args),
    )
    write_false_verdict(score_video("other.mp4"), with_id=True)
    assert "Learned 1 false alarm" in vad(*UPDATE_COMMAND).stdout
    assert thread_counts == [1]  # More threads would busy-wait for an occupied core.

    descendant_model = vadcli.update(
        other_model.path, model="next night.safetensors", threshold=1.2
    )
    output = vad(
        "train", "--from", descendant_model.path, "--verdicts", "review.csv", "--overwrite"
    )
    assert "Learned 1 false alarm" in output.stdout


def test_false_verdict_selects_only_its_object_and_orphaned_verdicts_are_skipped(vad, caplog):
    create_result("pair", (LEFT, 40, [3] * 60), (RIGHT, 50, [0.9] * 5 + [2] * 25))
    (result,) = vadcli.load_results("results")
    event = result.events[1]
    row = (event.start_frame, event.end_frame, "false", *event.box)
    Path("review.csv").write_text(
        "clip,footage,start_frame,end_frame,verdict,x,y,width,height\n"
        + "".join(
            f"pair,{video_id},{','.join(map(str, row))}\n"
            for video_id in (result.manifest.video_ids[0], "id-0123456789abcdef")
        )
    )
    (reviewed,) = read_review("review.csv", vadcli.recut(threshold=0.8))
    assert "skipping the verdicts of 1 clip" in caplog.text
    assert (reviewed.false_alarm_masks[60][7, RIGHT], reviewed.false_alarm_masks[60][7, LEFT]) == (
        True,
        False,
    )
    (reviewed,) = read_review("review.csv", vadcli.recut(threshold=2.5))
    assert (reviewed.false_alarm_masks, reviewed.false_alarm_count) == ({}, 0)


def test_verdict_on_deleted_video_does_not_block_other_verdicts(vad):
    rows = []
    for name in ("lawn", "runner"):
        write_false_verdict(score_video(shutil.copy(get_sample_path(name), ".")), with_id=True)
        header, row = Path("review.csv").read_text().splitlines()
        rows.append(row)
    Path("review.csv").write_text("\n".join([header, *rows]))
    Path("lawn.mp4").unlink()
    output = vad(*UPDATE_COMMAND)
    assert "Learned 1 false alarm" in output.stdout
    assert "skipping 1 marked clip" in output.stderr
    Path("runner.mp4").unlink()
    assert "moved or changed" in vad(*UPDATE_COMMAND, "--overwrite", status=1).stderr


def test_verdict_matches_file_after_it_grows():
    run_ffmpeg("-i", get_sample_path("runner"), "-c", "copy", "complete.ts")
    complete_bytes = Path("complete.ts").read_bytes()
    Path("night.ts").write_bytes(complete_bytes[: len(complete_bytes) * 9 // 10 // 188 * 188])
    write_false_verdict(before := score_video("night.ts"), with_id=True)
    Path("night.ts").write_bytes(complete_bytes)
    assert score_video("night.ts").manifest.source_hash != before.manifest.source_hash
    assert get_reviewed_clips() == ["night"]
