import shutil
import traceback
from pathlib import Path

import cv2
import numpy as np
import pytest

import vadcli
from benchmarks.common import write_video
from tests.helpers import (
    SAMPLE_MODEL_PATH,
    SAMPLES_DIRECTORY,
    get_sample_path,
    read_csv_rows,
    read_sample_frames,
    read_sample_rgb,
    run_ffmpeg,
)
from tests.preprocessing.synthetic import shift_images
from vadcli.detectors.appearance_model import AppearanceModel
from vadcli.detectors.protocol import Interval
from vadcli.models.model import load_model
from vadcli.video import probe
from vadcli.video.clips import Clip

STEP_COUNT = 400
OUTPUT_MODEL = Path("models/model.safetensors")
UPDATE_ARGUMENTS = ("train", "--from", SAMPLE_MODEL_PATH, "--model", OUTPUT_MODEL)


def find_events(frames, model=OUTPUT_MODEL):
    write_video(Path("new.mp4"), frames, 10)
    return vadcli.score("new.mp4", model, overlay=False)[0].events


def make_empty_scene(count):
    empty = cv2.resize(np.median(read_sample_frames("quiet")[::8], 0).astype(np.uint8), (240, 160))
    return np.repeat(empty[None], count, 0)


def draw_pedestrian(frames, start, leftward=False, row=120):
    for step in range(min(130, len(frames) - start)):
        x = 250 - 2 * step if leftward else 2 * step - 10
        cv2.ellipse(frames[start + step], (x, row), (5, 13), 0, 0, 360, 40, -1)
    return frames


def test_15_seconds_train_with_a_warning_and_5_do_not(vad):
    write_video(Path("5.mp4"), read_sample_frames("quiet")[:50], 10)
    write_video(Path("15.mp4"), read_sample_frames("quiet")[:150], 10)
    assert (
        "only 5 s of normal video: training needs about 15 s"
        in vad("train", "--normal", "5.mp4", status=1).stderr
    )
    assert "warning: only 15 s" in vad("train", "--normal", "15.mp4", "--steps", 10).stderr
    before = OUTPUT_MODEL.read_bytes()
    assert "--overwrite" in vad("train", "--normal", "15.mp4", status=1).stderr
    assert OUTPUT_MODEL.read_bytes() == before


def test_mixed_cameras_are_rejected(vad):
    write_video(Path("other.mp4"), read_sample_frames("quiet")[:60, ::-1], 10)
    result = vad(
        "train", "--normal", get_sample_path("quiet"), get_sample_path("bag"), "other.mp4", status=1
    )
    assert "other.mp4: not from the same camera" in result.stderr
    result = vad(*UPDATE_ARGUMENTS, "--normal", "other.mp4", status=1)
    assert "other.mp4: not from the same camera as the model" in result.stderr


def test_any_motion_is_anomalous_in_a_static_scene():
    vadcli.train(write_video(Path("static.mp4"), make_empty_scene(200), 10), steps=STEP_COUNT)
    assert find_events(make_empty_scene(80)) == []
    (event,) = find_events(draw_pedestrian(make_empty_scene(80), 20))
    assert event.box.y <= 120 <= event.box.y + event.box.height


def test_motion_against_a_one_way_flow_is_detected():
    normal = make_empty_scene(800)
    for start in range(0, 800, 37):
        draw_pedestrian(normal, start)
    vadcli.train(write_video(Path("lane.mp4"), normal, 10), steps=STEP_COUNT)
    assert find_events(draw_pedestrian(make_empty_scene(120), 5)) == []
    (event,) = find_events(draw_pedestrian(make_empty_scene(120), 5, leftward=True))
    assert event.reason == "wrong direction"


def test_day_and_night_train_one_model_without_false_alarms():
    def darken_frames(frames):
        y, x = np.mgrid[:320, :480]
        lamps = sum(np.exp(-((x - lamp_x) ** 2 + (y - 170) ** 2) / 9000) for lamp_x in (84, 392))
        return frames * (0.12 + 0.45 * lamps).astype("f4") + np.random.default_rng(0).normal(
            0, 2, frames.shape
        )

    write_video(Path("night.mp4"), darken_frames(read_sample_frames("day2")), 10)
    vadcli.train([get_sample_path("day1"), "night.mp4"], steps=STEP_COUNT)
    assert (
        find_events(read_sample_frames("quiet"))
        == find_events(darken_frames(read_sample_frames("quiet")))
        == []
    )
    assert find_events(darken_frames(read_sample_frames("cyclist")))


def test_anomaly_in_the_normal_video_is_excluded_and_still_detected():
    training = vadcli.train(
        [SAMPLES_DIRECTORY / "normal", get_sample_path("cyclist")], steps=2 * STEP_COUNT
    )
    (outlier,) = (
        outlier for outlier in training.doubts if outlier.path == get_sample_path("cyclist")
    )
    assert (
        sum(outlier.end_s - outlier.start_s for outlier in training.doubts)
        < 0.15 * training.training_amount
    )
    assert outlier.start_s < 6
    assert outlier.end_s > 8.5
    assert find_events(read_sample_frames("cyclist"))


@pytest.mark.parametrize("clip", ["runner", "lawn", "bag"])
def test_only_the_event_marked_false_is_suppressed(vad, scored_results_directory, clip):
    (event,) = read_csv_rows(scored_results_directory / clip / "events.csv")
    Path("review.csv").write_text(
        f"clip,start_frame,end_frame,verdict\n{clip},{event['start_frame']},{event['end_frame']},false\n"
    )
    result = vad(
        *UPDATE_ARGUMENTS, "--verdicts", "review.csv", "--scores", scored_results_directory
    )
    assert "Learned 1 false alarm as normal" in result.stdout
    clips_with_events = {
        scores.clip
        for scores in vadcli.score(SAMPLES_DIRECTORY / "test", overlay=False)
        if scores.events
    }
    assert clips_with_events == {"runner", "cyclist", "lawn", "bag"} - {clip}


def test_event_marked_real_is_preserved_despite_a_similar_false_one(vad):
    clips = [shutil.copy(get_sample_path("runner"), name) for name in ("false.mp4", "real.mp4")]
    run_ffmpeg("-i", get_sample_path("runner"), "-ss", 0.1, "-crf", 18, clips[1])
    events = [result.events[0] for result in vadcli.score(clips, SAMPLE_MODEL_PATH, overlay=False)]
    rows = [
        f"{verdict},{event.start_frame},{event.end_frame},{verdict}"
        for verdict, event in zip(("false", "real"), events, strict=True)
    ]
    for marked, is_detected in ((rows[:1], False), (rows, True)):
        Path("review.csv").write_text("\n".join(["clip,start_frame,end_frame,verdict", *marked]))
        vad(*UPDATE_ARGUMENTS, "--verdicts", "review.csv", "--overwrite")
        assert bool(vadcli.score(clips[1], out="rescored", overlay=False)[0].events) == is_detected


def test_updates_accumulate_and_the_model_size_stays_bounded(vad):
    assert (
        "That makes 3 minutes in all"
        in vad(*UPDATE_ARGUMENTS, "--normal", get_sample_path("bag")).stdout
    )
    vadcli.update(OUTPUT_MODEL, get_sample_path("quiet"), model=OUTPUT_MODEL, overwrite=True)
    assert OUTPUT_MODEL.stat().st_size < 1.05 * SAMPLE_MODEL_PATH.stat().st_size
    assert [
        bool(result.events)
        for result in vadcli.score(
            [get_sample_path("bag"), get_sample_path("runner")], overlay=False
        )
    ] == [False, True]


def test_offline_error_names_the_backbone_options(vad, monkeypatch):
    def fail_download(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    (line,) = vad("train", "--normal", get_sample_path("quiet"), status=1).stderr.splitlines()
    assert "--backbone DIRECTORY" in line
    assert "--backbone none" in line
    assert vadcli.score(get_sample_path("bag"), SAMPLE_MODEL_PATH, overlay=False)[0].events


def test_threshold_is_stored_without_retraining(vad, scored_results_directory):
    vad(*UPDATE_ARGUMENTS, "--threshold", 4)
    (result,) = vadcli.score(get_sample_path("runner"), overlay=False)
    (before,) = vadcli.load_results(scored_results_directory / "runner")
    assert (result.scores.score == before.scores.score).all()
    assert (result.manifest.rules.threshold, result.events) == (4, [])


def test_clips_of_a_slightly_re_aimed_camera_are_accepted():
    frames = read_sample_rgb("quiet")
    write_video(Path("first.mp4"), frames[:80], 10)
    write_video(Path("second.mp4"), shift_images(frames[80:], 16, -9), 10)
    training = vadcli.train(["first.mp4", "second.mp4"], steps=10, backbone="none")
    assert training.training_amount == pytest.approx(len(frames) / 10, abs=0.5)
    assert not training.doubts
    assert not vadcli.update(SAMPLE_MODEL_PATH, "second.mp4", model="updated").doubts


def test_each_file_is_decoded_once_and_each_color_sample_is_embedded_once(monkeypatch):
    paths = [
        write_video(Path(f"{name}.mp4"), read_sample_rgb(name)[:80], 10)
        for name in ("day1", "day2")
    ]
    opened_paths, image_hashes = [], []
    open_clip, embed_images = Clip.open, AppearanceModel.embed

    def record_path(clip, *arguments, **options):
        if not any(frame.filename == probe.__file__ for frame in traceback.extract_stack()):
            opened_paths.append(clip.path.name)
        return open_clip(clip, *arguments, **options)

    def record_images(model, images):
        image_hashes.extend(hash(image.tobytes()) for image in images)
        return embed_images(model, images)

    monkeypatch.setattr(Clip, "open", record_path)
    monkeypatch.setattr(AppearanceModel, "embed", record_images)
    vadcli.train(paths, steps=10)
    assert opened_paths == ["day1.mp4", "day2.mp4"]
    sample_count = load_model(OUTPUT_MODEL).detectors["appearance"].get_arrays()["image_count"]
    # Each sample has at most one augmented copy.
    assert sample_count <= len(set(image_hashes)) == len(image_hashes) <= 2 * sample_count


@pytest.mark.parametrize("frame_count", [2, 3])
def test_update_with_a_few_frames_is_rejected(frame_count):
    path = write_video(Path("short.mp4"), read_sample_rgb("quiet")[:frame_count], 10)
    with pytest.raises(vadcli.VadError, match="no uninterrupted second"):
        vadcli.update(SAMPLE_MODEL_PATH, path, model="updated")


def test_update_succeeds_if_an_outlier_overlaps_every_batch(monkeypatch):
    monkeypatch.setattr("vadcli.detectors.motion.find_outliers", lambda *_: [Interval(0, 3, 5)])
    path = write_video(Path("short.mp4"), read_sample_rgb("quiet")[:80], 10)
    (outlier,) = vadcli.update(SAMPLE_MODEL_PATH, path, model="updated").doubts
    assert (outlier.start_s, outlier.end_s) == (3, 5)


def test_speed_outlier_is_excluded_from_the_motion_detector_alone(monkeypatch):
    monkeypatch.setattr("vadcli.detectors.motion.find_outliers", lambda *_: [Interval(0, 0, 18)])
    vadcli.update(SAMPLE_MODEL_PATH, get_sample_path("bag"), model="updated")
    assert not load_model("updated").detectors["appearance"].model.arrays["is_outlier"].any()
