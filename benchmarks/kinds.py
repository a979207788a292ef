"""Recall by anomaly type, and the false alarm rate under nuisances, on edited held-out video."""

import csv
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from benchmarks import edits
from benchmarks.caches import cache_rd_weights
from benchmarks.common import (
    create_video_parser,
    parse_arguments,
    print_header,
    print_row,
    read_video,
    write_video,
)
from benchmarks.edits import Frames, Sprite
from benchmarks.runs import score_videos, train_model
from vadcli.arrays import Box
from vadcli.evaluation.localization import compute_iou

CAMERAS = ("ped2", "ped1", "umn/plaza", "umn/indoor")
TRIAL_COUNT = 2
"""The number of pedestrian tracks and photographs that are pasted into each clip."""
GROUND_TRUTH_NAME, ONE_WAY_TRAINING_NAME = "ground_truth.json", "one_way_normal.mp4"


def split_normal_video(directory: Path) -> tuple[list[Path], list[Frames], int]:
    """Return the training clips, the held-out normal clips, and the frame rate."""
    paths = sorted((directory / "train").iterdir())
    if len(paths) > 10:
        held_out_paths = paths[2 :: len(paths) // 4][:4]
        clips, frame_rates = zip(*map(read_video, held_out_paths), strict=True)
        return [path for path in paths if path not in held_out_paths], list(clips), frame_rates[0]
    # UMN: use the normal start of each test clip. People start to run before the labels begin.
    clips = []
    for label in csv.DictReader((directory / "labels" / "labels.csv").read_text().splitlines()):
        frames, fps = read_video(directory / "test" / f"{label['clip']}.mp4")
        clips.append(frames[: int(label["start_frame"]) - 2 * fps])
    return paths, [frames for frames in clips if len(frames) >= 6.8 * fps], fps


def compute_distance_maps(clips: list[Frames], fps: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's distance to any motion, and to any stationary foreground."""
    background = np.median([np.median(frames[::fps], 0) for frames in clips], 0).astype(np.uint8)
    motion_mask, stationary_mask = np.zeros((2, *background.shape), np.uint8)
    for frames in clips:
        samples = frames[:: fps // 2]
        for previous, current in itertools.pairwise(samples):
            motion_mask |= cv2.medianBlur(cv2.absdiff(previous, current), 3) > 25
        for start in range(0, len(samples) - 6, 3):
            window = samples[start : start + 6]
            difference = cv2.absdiff(window[0], background) * (np.ptp(window, axis=0) < 15)
            stationary_mask |= cv2.medianBlur(difference, 5) > 25
    return tuple(
        cv2.distanceTransform(1 - mask, cv2.DIST_L2, 5).clip(0, 999)
        for mask in (motion_mask, stationary_mask)
    )


def render_one_way_traffic(
    background: np.ndarray, track: list[Sprite], duration_s: int, fps: int, seed: int
) -> Frames:
    """Return frames of `background` in which `track` is replayed about every five seconds."""
    rng = np.random.default_rng(seed)
    frames = np.repeat(background[None], duration_s * fps, 0)
    for start_frame in range(-len(track), len(frames), 5 * fps):
        offset = rng.uniform(-6, 6, 2)
        sprites = [sprite.translate(*offset) for sprite in track]
        edits.paste_sprites(frames, start_frame + int(rng.integers(fps)), sprites)
    return frames


def extend_across_image(track: list[Sprite], shape: tuple[int, int], fps: int) -> list[Sprite]:
    return [
        sprite
        for sprite in edits.extend_track(track, 120 * fps)
        if -20 < sprite.x < shape[1] + 20 and -30 < sprite.y < shape[0] + 30
    ]


def generate_anomalies(
    frames: Frames,
    fps: int,
    track: list[Sprite],
    photo: np.ndarray,
    motion_distances: np.ndarray,
    stationary_distances: np.ndarray,
) -> Iterator[tuple[str, list[Sprite]]]:
    """Yield each anomaly's expected reason and its sprite for each frame."""
    background, height = np.median(frames[::fps], 0).astype(np.uint8), track[0].alpha.shape[0]
    normal_track = edits.extend_track(track, 4 * fps)
    yield "too fast", edits.extend_track(track, 6 * fps)[::3]
    yield "unfamiliar object", edits.create_photo_track(photo, height, normal_track)
    off_path_track = edits.maximize_clearance(normal_track, motion_distances, background)
    # An open square has no unvisited region.
    if edits.compute_clearance(off_path_track, motion_distances) >= height / 4:
        yield "where nobody goes", off_path_track
    lying_person = Sprite(np.rot90(track[0].pixels), np.rot90(track[0].alpha), 100, 100)
    (dark_object,) = edits.create_photo_track(photo // 3, height * 2 // 3, [lying_person])
    near_path_scores = np.minimum(stationary_distances, 50) - 0.1 * motion_distances
    for sprite in (lying_person, dark_object):
        sprites = edits.maximize_clearance([sprite], near_path_scores, background)
        yield "object left or person down", sprites * round(5.2 * fps)


def write_edited_clips(data_directory: Path, camera: str, output_directory: Path) -> None:
    """Write the edited clips, and a JSON file with the edit and the boxes of each."""
    training_paths, held_out_clips, fps = split_normal_video(data_directory / camera)
    training_clips = [read_video(path)[0] for path in training_paths]
    tracks = edits.extract_pedestrian_tracks(training_clips, fps)
    distance_maps = compute_distance_maps(training_clips + held_out_clips, fps)
    photos = np.load(data_directory / "stills" / "cifar10_subset.npz")["x_test"][::97]
    ground_truth = {}

    def write_clip(group: str, edit: str, frames: Frames, boxes: dict, **arguments: object) -> None:
        name = f"{len(ground_truth):03d}"
        write_video(output_directory / group / f"{name}.mp4", frames, **{"fps": fps} | arguments)
        ground_truth[name] = {"edit": edit, "boxes": boxes}

    background = np.median(training_clips[0][::fps], 0).astype(np.uint8)
    start_frame = round(1.6 * fps)
    crossing_track = extend_across_image(tracks[0], background.shape, fps)
    one_way_frames = render_one_way_traffic(background, crossing_track, 90, fps, 0)
    write_video(output_directory / ONE_WAY_TRAINING_NAME, one_way_frames, fps)
    for clip_index, frames in enumerate(held_out_clips):
        for trial in range(TRIAL_COUNT * clip_index, TRIAL_COUNT * (clip_index + 1)):
            track, photo = tracks[trial % len(tracks)], photos[trial]
            for edit, sprites in generate_anomalies(frames, fps, track, photo, *distance_maps):
                edited = frames.copy()
                write_clip("test", edit, edited, edits.paste_sprites(edited, start_frame, sprites))
        for edit, apply_fault in edits.CAMERA_FAULTS.items():
            boxes = dict.fromkeys(range(2 * fps, len(frames)), (0, 0, *frames.shape[:0:-1]))
            edited = np.concatenate([frames[: 2 * fps], apply_fault(frames[2 * fps :])])
            write_clip("test", edit, edited, boxes)
        for edit, arguments in edits.generate_nuisances(frames, fps, clip_index):
            write_clip("test", edit, boxes={}, **arguments)
        edited = render_one_way_traffic(background, crossing_track, 12, fps, clip_index + 1)
        first_index = max((len(crossing_track) - 8 * fps) * (clip_index + 1) // 5, 0)
        reversed_track = edits.mirror_track(crossing_track)[first_index:][: 8 * fps]
        boxes = edits.paste_sprites(edited, start_frame, reversed_track)
        write_clip("one_way", "wrong direction", edited, boxes)
    (output_directory / GROUND_TRUTH_NAME).write_text(
        json.dumps({"normal": list(map(str, training_paths)), "clips": ground_truth})
    )


def main() -> None:
    options = parse_arguments(create_video_parser(__doc__, CAMERAS))
    # Both are indexed by edit, then by camera.
    detections = defaultdict(lambda: defaultdict(list))
    frame_flags = defaultdict(lambda: defaultdict(list))
    unedited_s, false_event_count, seed = 0, 0, options.seeds[0]
    for camera in options.parts:
        directory = options.work / "kinds" / Path(camera).name
        if not (directory / GROUND_TRUTH_NAME).exists():
            write_edited_clips(options.data, camera, directory)
        ground_truth = json.loads((directory / GROUND_TRUTH_NAME).read_text())
        groups = {"test": ground_truth["normal"], "one_way": directory / ONE_WAY_TRAINING_NAME}
        for group, normal in groups.items():
            model_path = directory / f"{group}.safetensors"
            with cache_rd_weights(directory / "weights" / f"{group}-seed{seed}", options.retrain):
                train_model(options, normal, model_path, seed=seed)
            for result in score_videos(
                options, directory / group, model_path, directory / "results"
            ):
                edit, boxes = ground_truth["clips"][result.clip].values()
                if boxes:
                    reasons = [
                        event.reason
                        for event in result.events
                        if compute_iou(event.box, Box(*boxes.get(str(event.box_frame), (0,) * 4)))
                        >= 0.1
                    ]
                    detections[edit][camera].append((bool(reasons), edit in reasons))
                else:
                    frame_flags[edit][camera] += list(result.scores.score >= 1)
                if edit == "none":
                    unedited_s += result.scores.time_s[-1]
                    false_event_count += len(result.events)

    print_header("Event", *options.parts, "Found, box on it", "With this reason")
    for edit, by_camera in detections.items():
        recalls = np.concatenate(list(by_camera.values())).mean(0)
        print_row(
            edit,
            *(f"{sum(hit for hit, _ in by_camera[x])}/{len(by_camera[x])}" for x in options.parts),
            *(f"{recall:.0%}" for recall in recalls),
        )
    print_header("Frames flagged under", *options.parts, "Mean")
    for edit, by_camera in frame_flags.items():
        fractions = [np.mean(flags) for flags in by_camera.values()]
        print_row(edit, *(f"{fraction:.1%}" for fraction in (*fractions, np.mean(fractions))))
    print(
        f"\nUnedited: {false_event_count} false events in {unedited_s:.0f} s, "
        f"or {3600 * false_event_count / unedited_s:.0f} per hour"
    )


if __name__ == "__main__":
    main()
