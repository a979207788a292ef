"""Files of every earlier format must load completely. Never regenerate these fixtures."""

import json
import shutil
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import vadcli
from benchmarks.common import read_video, write_video
from tests.helpers import get_sample_path, read_csv_rows
from vadcli.evaluation.localization import compute_iou
from vadcli.evaluation.review import read_review
from vadcli.models.model import load_model
from vadcli.models.storage import compute_model_id
from vadcli.models.tensor_names import rename_network_tensors
from vadcli.results.recordings import merge_event_segments

FORMAT_1 = Path(__file__).with_name("format1")
FORMAT_2 = Path(__file__).with_name("format2")


RENAMED_TENSORS = {
    "scene.views": "backgrounds.views",
    "scene.gains": "backgrounds.gains",
    "scene.sharpness": "backgrounds.sharpness",
    "scene.hidden": "camera.hidden_fraction",
    "scene.restless": "camera.has_noise",
    "scene.roaming": "traffic.visited",
    "scene.wrong_way": "traffic.is_against_flow",
    "appearance.vectors": "appearance.embeddings",
    "appearance.outliers": "appearance.is_outlier",
    "appearance.lasting": "appearance.held_out_distances",
    "appearance.lasting_of": "appearance.image_count",
    "appearance.pictures": "appearance.reference_jpegs",
    "appearance.picture_ends": "appearance.reference_ends",
    "appearance.picture_vectors": "appearance.reference_embeddings",
    "camera.hidden": "camera.hidden_fraction",
    "camera.restless": "camera.has_noise",
    "traffic.roaming": "traffic.visited",
    "traffic.wrong_way": "traffic.is_against_flow",
    "history.stay": "history.stationary",
}
DROPPED_STATISTICS = {
    f"appearance.{name}" for name in ("notable", "usual", "saw_gray", "variation")
}


def read_stored_model(directory):
    path = directory / "model.safetensors"
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), json.loads(file.metadata()["vad"])


def write_stored_model(path, tensors, header):
    header = {name: value for name, value in header.items() if name != "id"}
    metadata = {"vad": json.dumps(header | {"id": compute_model_id(header, tensors)})}
    safetensors.numpy.save_file(tensors, path, metadata)


def assert_tensors_carried_over(stored_tensors, model):
    tensors, new_names = model.to_contents().tensors, set()
    for name, expected in stored_tensors.items():
        prefix, _, suffix = name.partition(".")
        new_name = RENAMED_TENSORS.get(name, name)
        if prefix in ("network", "motion"):
            (suffix,) = rename_network_tensors("rd", False, {suffix: expected})
            new_name = f"motion.{suffix}"
        actual = tensors[new_name]
        if suffix == "wrong_way":
            actual = np.moveaxis(actual, 0, -1)
        elif suffix == "picture_vectors":
            actual = actual.reshape(expected.shape)
        elif prefix == "history":  # the peaks in column 0 are converted to the new raw scores
            assert np.array_equal(*(x[:, 0].argsort(stable=True) for x in (actual, expected))), name
            actual, expected = actual[:, 1], expected[:, 1]
        assert np.array_equal(actual, expected), name
        new_names.add(new_name)
    assert len(new_names) == len(stored_tensors)


def test_format_1_model_finds_its_event_and_warns_of_no_memory(vad):
    (stored,) = vadcli.load_results(FORMAT_1 / "results")
    output = vad("score", FORMAT_1 / "clip.mp4", "--model", FORMAT_1 / "model.safetensors")
    (line,) = output.stderr.splitlines()
    assert "`vad train --from MODEL --normal DIR --overwrite` adds the memory" in line
    (result,) = vadcli.load_results("results")
    assert result.manifest.model_id == stored.manifest.model_id
    (event,), (expected,) = result.events, stored.events
    assert (event.reason, event.start_s) == (
        expected.reason,
        pytest.approx(expected.start_s, abs=0.2),
    )
    assert (event.box.y, event.box.height) == pytest.approx(
        (expected.box.y, expected.box.height), abs=7
    )


def test_format_1_migration_keeps_all_tensors():
    tensors, _ = read_stored_model(FORMAT_1)
    tensors["scene.roaming"] |= tensors.pop("scene.resting")
    assert tensors.pop("watched").all()
    assert_tensors_carried_over(tensors, load_model(FORMAT_1 / "model.safetensors"))


def test_format_1_migration_keeps_zones_and_threshold():
    tensors, header = read_stored_model(FORMAT_1)
    tensors["watched"][20:] = tensors["watched"][3:7, 11:30] = False
    write_stored_model("zoned", tensors, header | {"threshold": 1.2})
    assert np.array_equal(load_model("zoned").roi.compute_cell_mask(), tensors["watched"])
    (result,) = vadcli.score(FORMAT_1 / "clip.mp4", "zoned", overlay=False)
    assert (result.manifest.rules.threshold, result.events) == (1.2, [])


def test_update_adds_a_memory_bank_to_a_format_1_model(vad):
    base, output = FORMAT_1 / "model.safetensors", "models/model.safetensors"
    vad("train", "--from", base, "--model", output, "--normal", get_sample_path("day1"))
    assert (
        vad("score", get_sample_path("bag"), get_sample_path("quiet"), "--no-overlay").stderr == ""
    )
    reasons = [[event.reason for event in r.events] for r in vadcli.load_results("results")]
    assert reasons == [["object left or person down"], []]


def test_format_1_results_work_with_every_command():
    shutil.copytree(FORMAT_1 / "results", "results")
    events, (stored,) = (
        read_csv_rows("results/clip/events.csv"),
        vadcli.load_results("results")[0].events,
    )
    assert vadcli.evaluate("results/clip/events.csv").event_recall == 1
    assert events[0]["reason"] in vadcli.write_report().read_text("utf-8")
    (event,) = vadcli.recut(padding=0)[0].events  # the box and reason are recomputed from the maps
    assert replace(event, box=stored.box) == stored
    assert compute_iou(event.box, stored.box) > 0.8


def test_format_1_verdicts_match_stored_results():
    shutil.copytree(FORMAT_1 / "results", "results")
    Path("review.csv").write_text(
        'clip,start_frame,end_frame,start_s,end_s,verdict\n"clip.mp4",18,44,1.8,4.4,false\n'
    )
    (actual,) = read_review("review.csv", vadcli.load_results("results"))
    assert actual.false_alarms_match_events
    assert set(range(18, 45)) <= set(actual.false_alarm_masks)
    assert 0 < actual.false_alarm_masks[22].mean() < 0.2
    assert vadcli.recut(skip=["too fast"])[0].events == []
    assert len(vadcli.recut(skip=[])[0].events) == 1


def test_format_2_model_loads_completely():
    model, (tensors, _) = load_model(FORMAT_2 / "model.safetensors"), read_stored_model(FORMAT_2)
    assert tensors.keys() >= DROPPED_STATISTICS
    assert_tensors_carried_over({k: tensors[k] for k in tensors.keys() - DROPPED_STATISTICS}, model)
    assert list(model.detectors) == ["motion", "appearance", "traffic", "hours", "camera"]
    assert (model.threshold, model.history.events_per_day) == (0.95, 7)
    assert model.roi.ignore == ((0, 0, 15, 64),)


def test_format_2_migration_keeps_each_groups_threshold():
    tensors, header = read_stored_model(FORMAT_2)
    for detector in header["detectors"].values():
        for calibration in detector["calibrations"].values():
            calibration["alarming"] += 0.5
    write_stored_model("raised", tensors, header)
    original = load_model(FORMAT_2 / "model.safetensors")
    for name, detector in load_model("raised").detectors.items():
        assert len(detector.thresholds) == len(header["detectors"][name]["calibrations"])
        for group, threshold in detector.thresholds.items():
            assert threshold > original.detectors[name].thresholds[group], group
    motion = read_stored_model(FORMAT_2)[1]["detectors"]["motion"]["calibrations"]["motion"]
    assert original.motion.thresholds == {"motion": motion["alarming"] - motion["ordinary"]}


def test_format_2_migration_keeps_exemplars():
    tensors, header = read_stored_model(FORMAT_2)
    row_length = 3 + tensors["motion.memory"].shape[1]
    exemplars = np.random.default_rng(0).random((5, row_length), np.float32)
    write_stored_model("reviewed", tensors | {"motion.exemplars": exemplars}, header)
    assert np.array_equal(load_model("reviewed").motion.exemplars.rows, exemplars)


@pytest.mark.parametrize("directory", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_migrated_model_is_saved_as_format_3(directory):
    model = load_model(directory / "model.safetensors")
    model.save("model.safetensors")
    assert read_stored_model(Path())[1]["format"] == 3
    actual, expected = load_model("model.safetensors").to_contents(), model.to_contents()
    assert actual.header == expected.header
    np.testing.assert_equal(actual.tensors, expected.tensors)


def test_format_2_model_can_be_updated():
    base = load_model(FORMAT_2 / "model.safetensors")
    frames, fps = read_video(min((FORMAT_2 / "yard").iterdir()), "rgb24")
    frames[:, 22:50, 72:100] = frames[:, 22:50, 100:128]  # removes the bag
    normal = write_video(Path("normal.mp4"), frames, fps)
    training = vadcli.update(FORMAT_2 / "model.safetensors", normal, "updated")
    updated = load_model("updated")
    assert training.training_amount > 0
    assert updated.history.duration_s == pytest.approx(
        base.history.duration_s + training.training_amount
    )
    assert updated.history.ancestors == [*base.history.ancestors, base.id]
    assert (updated.threshold, updated.roi) == (base.threshold, base.roi)
    assert len(vadcli.score(FORMAT_2 / "yard", "updated", overlay=False)) == 2


def test_format_2_model_finds_its_event():
    results = vadcli.score(FORMAT_2 / "yard", FORMAT_2 / "model.safetensors", overlay=False)
    (actual,), (expected,) = (
        merge_event_segments(results),
        merge_event_segments(vadcli.load_results(FORMAT_2 / "results")),
    )
    assert compute_iou(actual.peak_segment.event.box, expected.peak_segment.event.box) > 0.5


def test_format_2_results_work_with_every_command():
    shutil.copytree(FORMAT_2 / "results", "results")
    (expected,) = merge_event_segments(vadcli.load_results("results"))
    first = expected.segments[0].event
    assert (len(expected.segments), first.start_time.timestamp()) == (2, 1773523813.4)
    assert vadcli.evaluate("results").event_recall == 1
    vadcli.write_report()
    row = read_csv_rows("results/report.csv")[0]
    assert (row["id"], row["camera"], row["duration_s"][:3]) == (first.id, "yard", "4.5")
    assert Path("results", row["video"]).is_file()
    (recomputed,) = merge_event_segments(vadcli.recut(padding=0))  # recomputed from the maps
    # The stored event starts one frame after the first anomalous row of its own scores.csv.
    rows = read_csv_rows(expected.segments[0].result.folder / "scores.csv")
    assert [row["anomalous"] for row in rows[32:34]] == ["0", "1"]
    start = {
        "start_frame": 33,
        "start_s": 3.3,
        "start_time": first.start_time - timedelta(seconds=0.1),
    }
    event_id = recomputed.segments[0].event.id
    assert [part.event for part in recomputed.segments] == [
        replace(first, id=event_id, **start),
        replace(expected.segments[1].event, id=event_id),
    ]
