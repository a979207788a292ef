"""Video as recorders write it: short files, many files, unusual hours, and low frame rates."""

import argparse
import os
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

import vadcli
from benchmarks.cameras import ROBUSTNESS_CLIPS, compare_variants
from benchmarks.common import create_video_parser, parse_arguments, print_header, print_row
from benchmarks.runs import ensure_default_model, score_videos
from benchmarks.speed import VAD_COMMAND, measure_command
from vadcli.results.recordings import find_recording_gaps, merge_event_segments

TEN_SECOND_GOP_OPTIONS = "-preset veryfast -crf 12 -g 50 -sc_threshold 0"
RECORDER_OPTIONS = {
    "padded": "-vf fps=10/3,fps={rate}",
    "bunched": "-vf settb=1/1000,setpts='1000*if(lt(mod(T,2),0.6),floor(T/2)*2+0.58+mod(T,2)/30,T)'"
    " -fps_mode passthrough -enc_time_base 1/1000 -bf 0",
    "two a second": "-vf fps=2",
    "squeezed": "-vf scale=704:576,setsar=0",
}


def run_ffmpeg(source: Path, output_options: str, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    measure_command("ffmpeg", "-y", "-i", source, *output_options.split(), target)
    return target


def time_scoring(options: argparse.Namespace, path: Path, output_directory: Path) -> float:
    """Return the wall-clock seconds of `vad score` with room's model."""
    arguments = ("--model", ensure_default_model(options, "room"), "--out", output_directory)
    command = (*VAD_COMMAND, "score", path, *arguments, "--no-overlay", "--device", options.device)
    return measure_command(*command).wall_s


def compare_split_files(options: argparse.Namespace) -> None:
    """Score the staged hour with a keyframe every 10 s, as one file and split at the keyframes."""
    (source,) = (options.data / "room" / "test").iterdir()
    directory, start_time = options.work / "cut", datetime(2020, 11, 23, 20, 21)
    if not (single_path := directory / "whole" / source.name).exists():
        run_ffmpeg(source, TEN_SECOND_GOP_OPTIONS, single_path)
        segment_options = "-c copy -f segment -segment_time 10 -reset_timestamps 1"
        run_ffmpeg(single_path, segment_options, directory / "parts" / "%04d.mp4")
        for index, path in enumerate(sorted((directory / "parts").iterdir())):
            path.rename(path.with_stem(f"{start_time + timedelta(seconds=10 * index):%F_%H-%M-%S}"))
    print_header("room's staged hour", "Files", "Events", "The same", "Flags equal", "Time")
    for name in ("whole", "parts"):
        output_directory, times = directory / f"{name}-results", []
        for _ in options.seeds:
            shutil.rmtree(output_directory, ignore_errors=True)
            times.append(time_scoring(options, directory / name, output_directory))
        results = vadcli.load_results(output_directory)
        events = {
            (round(event.start_time.timestamp()), event.reason, round(merged_event.duration_s))
            for merged_event in merge_event_segments(results)
            for event in [merged_event.segments[0].event]
        }
        flags = np.concatenate([result.scores.score for result in results]) >= 1
        if name == "whole":
            expected_events, expected_flags = events, flags
        counts = len(results), len(events), len(events & expected_events)
        print_row(name, *counts, f"{np.mean(flags == expected_flags):.2%}", f"{min(times):.1f} s")


def measure_rerun(options: argparse.Namespace) -> None:
    """Score 10,000 files of 2 s, and then again with one more file."""
    (source,) = (options.data / "room" / "test").iterdir()
    shutil.rmtree(directory := options.work / "many", ignore_errors=True)
    short_path = run_ffmpeg(source, "-t 2", directory / "short.mp4")

    def add_file(index: int) -> None:
        start_time = datetime(2020, 11, 23, 12) + timedelta(seconds=2 * index)
        path = directory / "room" / f"{start_time:%F/%H/%M.%S}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(short_path, path)

    for index in range(10_000):
        add_file(index)
    print_header("10,000 files of 2 s", "Time")
    for index, name in enumerate(("scored", "again, with one new file"), 10_000):
        print_row(name, f"{time_scoring(options, directory / 'room', directory / 'results'):.1f} s")
        add_file(index)


def measure_unusual_hours(options: argparse.Namespace) -> None:
    """Score the first ten minutes of each daytime hour of 17 November, timestamped as 03:00."""
    shutil.rmtree(directory := options.work / "hours", ignore_errors=True)
    model_path, room = ensure_default_model(options, "room"), options.data / "room"
    for hour in range(10, 22):
        (source,) = (room / "later" / "2020-11-17").glob(f"*_{hour}-00-00.mp4")
        run_ffmpeg(source, "-t 600 -c copy", directory / "night" / f"2020-12-{hour}_03-00-00.mp4")
    print_header("From the hour", 'Events of "unusual hour"', "Their highest score")
    for result in score_videos(options, directory / "night", model_path, directory / "results"):
        peaks = [event.peak_score for event in result.events if event.reason == "unusual hour"]
        print_row(result.clip[8:10], len(peaks), f"{max(peaks, default=0):.2f}")
    time_range = {"since": "2020-11-16 14:55", "until": "2020-11-16 16:05"}
    results = score_videos(options, room / "train", model_path, directory / "gap", **time_range)
    for gap in find_recording_gaps(directory / "gap", results):
        print(f"\nA gap from {gap.start:%F %T} to {gap.end:%T}")


def compare_recorder_formats(options: argparse.Namespace) -> None:
    shutil.rmtree(directory := options.work / "recorders", ignore_errors=True)
    for camera, (event_clip, normal_clip, frame_count) in ROBUSTNESS_CLIPS.items():
        for name, limit in ((event_clip, ""), (normal_clip, f"-frames:v {frame_count}")):
            source = options.data / camera / "test" / f"{name}.mp4"
            reference_path = directory / camera / "none" / source.name
            run_ffmpeg(source, f"{limit} -crf 18", reference_path)
            for variant, template in RECORDER_OPTIONS.items():
                output_options = template.format(rate=25 if camera == "falls" else 10) + " -crf 18"
                run_ffmpeg(
                    reference_path, output_options, directory / camera / variant / source.name
                )
    compare_variants(options, directory, "Format", RECORDER_OPTIONS)


def main() -> None:
    parts = {
        "cut": compare_split_files,
        "rerun": measure_rerun,
        "hours": measure_unusual_hours,
        "recorders": compare_recorder_formats,
    }
    options = parse_arguments(create_video_parser(__doc__, list(parts)))
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
