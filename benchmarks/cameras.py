"""Real cameras: event boxes, the event budget, hourly updates, and weather."""

import argparse
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

import vadcli
from benchmarks import weather
from benchmarks.common import (
    create_video_parser,
    parse_arguments,
    print_header,
    print_row,
    read_video,
    write_video,
)
from benchmarks.runs import (
    FRAME_METRICS,
    ensure_default_model,
    evaluate_model,
    get_frame_metrics,
    score_videos,
)
from benchmarks.scoreboard import measure_day
from vadcli.arrays import Box
from vadcli.evaluation.localization import compute_iou
from vadcli.evaluation.matching import match_labels

CARPET_FRAMES, CARPET_POINT = range(16_896, 17_095), (70, 58)
"""When and where the person in room/test lies on the carpet. The point is model-labeled."""
ROBUSTNESS_CLIPS = {
    "ped2": ("Test001", "Test002", 90),
    "ped1": ("Test019", "Test003", 85),
    "falls": ("fall32", "fall20", 320),
}
"""By camera: a clip with an event, a second clip, and its frame count before its own event."""
UPDATE_COUNT = 30


def measure_boxes(options: argparse.Namespace) -> None:
    def score_camera(camera: str) -> list[vadcli.Result]:
        model_path = ensure_default_model(options, camera)
        output_directory = options.work / "boxes" / camera
        return score_videos(options, options.data / camera / "test", model_path, output_directory)

    print_header("Event", "Found, box on the person")
    clips = match_labels(options.data / "falls" / "labels", score_camera("falls")).clips
    hit_count = sum(
        has_box_on_person(clip.result, int(clip.ground_truth.argmax())) for clip in clips
    )
    print_row("falls", f"{hit_count}/{len(clips)}")
    (result,) = score_camera("room")
    reasons = (
        event.reason
        for event in result.events
        if event.box_frame in CARPET_FRAMES and compute_iou(event.box, Box(*CARPET_POINT, 1, 1))
    )
    print_row("room, on the carpet", next(reasons, "missed"))


def has_box_on_person(result: vadcli.Result, fall_frame: int) -> bool:
    """The labels have no boxes, so the person is the difference from the frames before the fall."""
    frames, _ = read_video(Path(result.manifest.source))
    background = np.median(frames[:fall_frame], 0)
    for event in (event for event in result.events if event.box_frame >= fall_frame):
        x, y, width, height = event.box
        changed_mask = np.abs(frames[event.box_frame] - background) > 25
        person_mask = cv2.medianBlur(changed_mask.view(np.uint8), 5)
        if person_mask[y : y + height, x : x + width].mean() >= 0.2:
            return True
    return False


def measure_event_budgets(options: argparse.Namespace) -> None:
    """Score the normal days of room/later with other budgets than the scoreboard's default."""
    base_path, later = ensure_default_model(options, "room"), options.data / "room" / "later"
    print_header("Day", "--events-per-day", "Events", "Frames flagged", "Reasons")
    for day in options.days or sorted(path.name for path in later.iterdir()):
        for budget in options.budgets:
            model_path = options.work / f"{budget:g}-per-day.safetensors"
            vadcli.update(base_path, model=model_path, events_per_day=budget, overwrite=True)
            output_directory = options.work / "days" / f"{day}-{budget:g}"
            metrics = measure_day(score_videos(options, later / day, model_path, output_directory))
            anomalous_percent = f"{metrics['flagged_fraction']:.2%}"
            print_row(day, f"{budget:g}", metrics["events"], anomalous_percent, metrics["reasons"])


def measure_updates(options: argparse.Namespace) -> None:
    """Train on the first hours of room, and add the last `UPDATE_COUNT` one at a time."""
    model_path = options.work / "hourly.safetensors"
    hour_paths = sorted((options.data / "room" / "train").rglob("*.mp4"))
    vadcli.train(
        hour_paths[:-UPDATE_COUNT],
        model_path,
        seed=options.seeds[0],
        backbone=options.backbone,
        device=options.device,
        overwrite=True,
    )
    start_time = time.perf_counter()
    for path in hour_paths[-UPDATE_COUNT:]:
        vadcli.update(model_path, path, device=options.device, overwrite=True)
    update_s = (time.perf_counter() - start_time) / UPDATE_COUNT
    metrics = get_frame_metrics(
        evaluate_model(options, "room", model_path, options.work / "hourly")
    )
    size = f"{model_path.stat().st_size / 1e6:.0f} MB"
    print_header("room", *FRAME_METRICS.values(), "Model", "An update")
    print_row(f"after {UPDATE_COUNT} updates", *metrics, size, f"{update_s:.0f} s")


def measure_weather(options: argparse.Namespace) -> None:
    for camera, (event_clip, normal_clip, normal_frame_count) in ROBUSTNESS_CLIPS.items():
        if (directory := options.work / "weather" / camera).exists():
            continue
        for name, frame_count in ((event_clip, None), (normal_clip, normal_frame_count)):
            frames, fps = read_video(options.data / camera / "test" / f"{name}.mp4", "rgb24")
            write_video(directory / "none" / f"{name}.mp4", frames[:frame_count], fps)
            for effect in weather.EFFECTS:
                edited_frames = weather.apply_effect(effect, frames[:frame_count], fps)
                write_video(directory / effect / f"{name}.mp4", edited_frames, fps)
    compare_variants(options, options.work / "weather", "Effect", weather.EFFECTS)


def compare_variants(
    options: argparse.Namespace, directory: Path, title: str, variants: Iterable[str]
) -> None:
    """Print whether the clips in `directory`/<camera>/<variant> give the events of variant none."""
    outcomes: dict[str, list[str]] = {variant: [] for variant in variants}
    for camera, (*clips, _) in ROBUSTNESS_CLIPS.items():
        model_path = ensure_default_model(options, camera)
        results = score_videos(options, directory / camera, model_path, directory / "results")
        events = {result.clip: result.events for result in results}
        for variant, row in outcomes.items():
            matches = (match_events(events[f"{variant}/{x}"], events[f"none/{x}"]) for x in clips)
            row.append("right" if all(matches) else "wrong")
    print_header(title, *ROBUSTNESS_CLIPS)
    for variant, row in outcomes.items():
        print_row(variant, *row)


def match_events(actual: Sequence[vadcli.Event], expected: Sequence[vadcli.Event]) -> bool:
    """Return whether the counts are equal and each pair starts within one second."""
    return len(actual) == len(expected) and all(
        abs(a.start_s - b.start_s) <= 1 for a, b in zip(actual, expected, strict=True)
    )


def main() -> None:
    parts = {
        "boxes": measure_boxes,
        "days": measure_event_budgets,
        "updates": measure_updates,
        "weather": measure_weather,
    }
    parser = create_video_parser(__doc__, list(parts))
    parser.add_argument("--days", nargs="+", help="only these days of room/later")
    parser.add_argument("--budgets", type=float, nargs="+", default=[3], help="events per day")
    options = parse_arguments(parser)
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
