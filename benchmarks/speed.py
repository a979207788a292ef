"""Whole-process times and peak memory of every feature and of its peer. Needs ffmpeg.

DVR-Scan bundles its own cv2: install it in another environment, and put it on PATH.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from subprocess import DEVNULL, Popen, check_output
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.common import (
    create_parser,
    get_model_path,
    parse_arguments,
    print_header,
    print_row,
    unpack_image_dataset,
)
from tests.helpers import store_result
from vadcli.methods import METHODS
from vadcli.video.writer import X264_OPTIONS

VAD_COMMAND = (sys.executable, "-m", "vadcli")
DECODE_COMMAND = (
    sys.executable,
    "-c",
    """import av, sys
with av.open(sys.argv[1]) as file:
    file.streams.video[0].thread_type = "AUTO"
    for frame in file.decode(video=0): pass""",
)


class ResourceUsage(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: int

    def __str__(self) -> str:
        return f"{self.wall_s:.2f} s, {self.megabytes} MB"


def measure_command(*command: object) -> ResourceUsage:
    start_time = time.perf_counter()
    redirections = dict.fromkeys(("stdin", "stdout", "stderr"), DEVNULL)
    process = Popen(list(map(str, command)), **redirections)
    exit_event = threading.Event()
    memory_samples = [0]

    def sample_memory() -> None:
        """Sum the proportional set size of the process and its workers."""
        while not exit_event.wait(1):
            with suppress(psutil.Error):
                processes = [
                    parent := psutil.Process(process.pid),
                    *parent.children(recursive=True),
                ]
                memory_samples.append(
                    sum(member.memory_full_info().pss for member in processes) >> 20
                )

    threading.Thread(target=sample_memory, daemon=True).start()
    _, status, usage = os.wait4(process.pid, 0)
    wall_s = time.perf_counter() - start_time
    megabytes = max(usage.ru_maxrss >> 10, *memory_samples)
    exit_event.set()
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return ResourceUsage(wall_s, usage.ru_utime + usage.ru_stime, megabytes)


class SpeedBenchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.round_count = options, len(options.seeds)
        self.directory = (options.work / "speed").absolute()
        self.ped2 = options.data.absolute() / "ped2"
        self.directory.mkdir(exist_ok=True)
        self.model = self.directory / "ped2.safetensors"
        self.output_directory = self.directory / "results"
        if not self.model.exists():
            self.train(self.ped2 / "train", self.model)

    def transcode(
        self, name: str, source: Path, output_options: str, input_options: str = ""
    ) -> Path:
        """Run ffmpeg once, and return the output file, or its directory if `name` is a pattern."""
        path = self.directory / name
        result_path = path.parent if "%" in name else path
        if not result_path.exists():
            path.parent.mkdir(exist_ok=True)
            measure_command(
                "ffmpeg", *input_options.split(), "-i", source, *output_options.split(), path
            )
        return result_path

    def create_busy_video(
        self, frame_count: int, height: int = 240, fps: int = 10, split: str = "test"
    ) -> Path:
        """Concatenate and loop Ped2's clips at crf 23. Above 10 fps, frames are blended."""
        concat_path = self.directory / f"{split}.txt"
        concat_path.write_text(
            "".join(f"file '{p}'\n" for p in sorted((self.ped2 / split).iterdir()))
        )
        output_options = (
            f"-vf framerate={fps},scale=-2:{height} -preset veryfast -frames:v {frame_count}"
        )
        name = f"{split}_{frame_count}_{height}p{fps}.mp4"
        return self.transcode(
            name, concat_path, output_options, "-stream_loop -1 -f concat -safe 0"
        )

    def create_idle_video(self, codec: str) -> Path:
        """Create a minute at 25 fps and 4 Mbit/s: sensor noise, with motion in the last tenth."""
        video_filter = "fps=25,loop=1350:1,scale=-2:1080,noise=alls=6:allf=t"
        output_options = (
            f"-vf {video_filter} -frames:v 1500 -c:v {codec} -preset ultrafast -b:v 4M -g 50"
        )
        return self.transcode(
            f"idle_{codec}.mp4", self.ped2 / "test" / "Test001.mp4", output_options
        )

    def loop_video(self, path: Path, loop_count: int) -> Path:
        return self.transcode(
            f"{path.stem}_x{loop_count}.mp4", path, "-c copy", f"-stream_loop {loop_count - 1}"
        )

    def train(self, path: Path, model: Path, *options: object) -> ResourceUsage:
        return measure_command(
            *VAD_COMMAND, "train", "--normal", path, "--model", model, "--overwrite", *options
        )

    def score(self, path: Path, *options: object, model: Path | None = None) -> ResourceUsage:
        shutil.rmtree(self.output_directory, ignore_errors=True)
        path_options = ("--model", model or self.model, "--out", self.output_directory)
        return measure_command(*VAD_COMMAND, "score", path, *path_options, *options)

    def compare_with_peer(self, name: str, path: Path, peer_name: str, *peer: object) -> None:
        runs = [
            (self.score(path, "--no-overlay"), measure_command(*peer))
            for _ in range(self.round_count)
        ]
        vad_usage, peer_usage = (
            statistics.median_low(column) for column in zip(*runs, strict=True)
        )
        ratio = peer_usage.wall_s / vad_usage.wall_s
        print_row(name, vad_usage, f"{peer_name}: {peer_usage.wall_s:.2f} s", f"{ratio:.2f}")


def compare_peers(benchmark: SpeedBenchmark) -> None:
    """`vad` scores five frames per second at 240 rows, and the peer's options match that."""
    print_header("Scoring", "vad", "Peer", "Times the peer's speed")
    for name, path, peer_options in (
        ("10,000 busy frames, 240p", benchmark.create_busy_video(10_000), "-fs 1"),
        ("1,500 busy frames, 1080p", benchmark.create_busy_video(1500, 1080), "-fs 1 -df 4"),
        ("1,500 idle frames, 1080p, H.264", benchmark.create_idle_video("libx264"), "-fs 4 -df 4"),
        ("1,500 idle frames, 1080p, HEVC", benchmark.create_idle_video("libx265"), "-fs 4 -df 4"),
    ):
        peer = ("dvr-scan", "-i", path, "-so", *peer_options.split())
        benchmark.compare_with_peer(name, path, f"DVR-Scan {peer_options}", *peer)


def measure_day(benchmark: SpeedBenchmark) -> None:
    """Score 17 November of room. Run `benchmarks.scoreboard room` first, for the model."""
    directory = benchmark.options.data / "room" / "later" / "2020-11-17"
    model = get_model_path(benchmark.options, "room", 0)
    print_header("A day of room", "Time and memory", "Results", "Times the peer's speed")
    peer_usage = measure_command("dvr-scan", "-so", "-i", *sorted(directory.iterdir()))
    print_row("dvr-scan -so", peer_usage, "", "")
    for options in (["--no-overlay"], []):
        vad_usage = benchmark.score(directory, *options, model=model)
        size = sum(path.stat().st_size for path in benchmark.output_directory.rglob("*"))
        ratio = f"{peer_usage.wall_s / vad_usage.wall_s:.2f}"
        print_row(" ".join(["vad score", *options]), vad_usage, f"{size / 1e6:.0f} MB", ratio)


def compare_codec_limits(benchmark: SpeedBenchmark) -> None:
    """The peers are decoding alone, and ffmpeg with the overlay's size and encoder options."""
    print_header("Scoring", "vad", "Peer", "Times the peer's speed")
    long_path = benchmark.loop_video(benchmark.create_busy_video(1500, 1080), 7)
    benchmark.compare_with_peer(
        "10,500 frames, 1080p", long_path, "decoding", *DECODE_COMMAND, long_path
    )
    output_options = [
        argument for name, value in X264_OPTIONS.items() for argument in (f"-{name}", value)
    ]
    for name, path, video_filter in (
        ("10,000 frames, 240p", benchmark.create_busy_video(10_000), "pad=iw:284"),
        (
            "1,500 frames, 1080p",
            benchmark.create_busy_video(1500, 1080),
            "scale=1496:998:flags=area,pad=iw:1080",
        ),
    ):
        peer = (
            "-y",
            "-i",
            path,
            "-vf",
            video_filter,
            *output_options,
            "-g",
            50,
            benchmark.directory / "peer.mp4",
        )
        scoring_usage = benchmark.score(path, "--no-overlay")
        peer_usage = measure_command("ffmpeg", *peer)
        overlay_usage = measure_command(
            *VAD_COMMAND,
            "score",
            path,
            "--model",
            benchmark.model,
            "--out",
            benchmark.output_directory,
            "--overlay",
        )
        size = next(benchmark.output_directory.rglob("overlay.mp4")).stat().st_size
        print_row(
            f"its overlay of {size / 1e6:.0f} MB, "
            f"after {scoring_usage.wall_s:.1f} s of scoring {name}",
            overlay_usage,
            f"ffmpeg: {peer_usage.wall_s:.2f} s",
            f"{peer_usage.wall_s / overlay_usage.wall_s:.2f}",
        )


def measure_inputs(benchmark: SpeedBenchmark) -> None:
    first_clip = benchmark.ped2 / "test" / "Test001.mp4"
    busy_path = benchmark.create_busy_video(10_000)
    video_filter = (
        "-vf trim=end_frame=1,loop=-1:1,noise=alls=4:allf=t -frames:v 10000 -preset veryfast"
    )
    segment_options = (
        "-preset veryfast -g 20 -sc_threshold 0 -f segment -segment_time 2 -reset_timestamps 1"
    )
    cases = {
        "180 frames, 240p": (first_clip,),
        "1,000 frames, 240p": (benchmark.create_busy_video(1000),),
        "10,000 frames, 240p, quiet": (benchmark.transcode("quiet.mp4", first_clip, video_filter),),
        "10,000 frames, 240p, 30 a second": (benchmark.create_busy_video(10_000, fps=30),),
        "200 frames, 2160p": (benchmark.create_busy_video(200, 2160),),
        "2,000 PNG frames, 240p": (
            benchmark.transcode("frames/%05d.png", busy_path, "-frames:v 2000"),
        ),
        "500 clips of 20 frames": (
            benchmark.transcode("short/%03d.mp4", busy_path, segment_options),
        ),
        "2,000 frames, 240p, --clips": (benchmark.create_busy_video(2000), "--clips"),
    }
    print_header("vad score --no-overlay", "Time and memory")
    for name, (path, *options) in cases.items():
        print_row(name, benchmark.score(path, "--no-overlay", *options))


def measure_commands(benchmark: SpeedBenchmark) -> None:
    """Time each command and API function on a 15 s fall and on room's staged hour.

    Run `benchmarks.scoreboard falls room` first, for the models.
    """
    print_header("Command", "Small, CLI", "Small, API", "Large, CLI", "Large, API")
    table: dict[str, list[str]] = {}
    for camera, clip in (("falls", "test/fall32.mp4"), ("room", "test")):
        data = benchmark.options.data / camera
        output_directory = benchmark.output_directory
        updated_path = benchmark.directory / "new.safetensors"
        model = get_model_path(benchmark.options, camera, 0)
        path, labels = data / clip, data / "labels"
        steps = {
            "score": (
                ("score", path, "--model", model, "--out", output_directory, "--no-overlay"),
                f"score('{path}', '{model}', '{output_directory}', overlay=False)",
            ),
            "events": (
                ("events", output_directory, "--threshold", 1.2),
                f"recut('{output_directory}', threshold=1.2)",
            ),
            "eval": (
                ("eval", "--gt", labels, "--scores", output_directory),
                f"evaluate('{labels}', '{output_directory}')",
            ),
            "report": (("report", output_directory), f"write_report('{output_directory}')"),
            "train --from": (
                (
                    "train",
                    "--from",
                    model,
                    "--normal",
                    path,
                    "--model",
                    updated_path,
                    "--overwrite",
                ),
                f"update('{model}', '{path}', '{updated_path}', overwrite=True)",
            ),
        }
        for use_api in (False, True):
            shutil.rmtree(output_directory, ignore_errors=True)
            for name, (arguments, call) in steps.items():
                program = (sys.executable, "-c", f"import vadcli; vadcli.{call}")
                usage = (
                    measure_command(*program)
                    if use_api
                    else measure_command(*VAD_COMMAND, *arguments)
                )
                table.setdefault(name, []).append(f"{usage.wall_s:.1f} s")
    for name, times in table.items():
        print_row(name, *times)


def measure_training(benchmark: SpeedBenchmark) -> None:
    print_header("vad train", "Time and memory", "Decoding alone")
    joined_path = benchmark.create_busy_video(2550, split="train")
    for name, path in (
        ("Ped2's normal clips joined, 4 minutes", joined_path),
        ("ten times over, 42 minutes", benchmark.loop_video(joined_path, 10)),
        ("forty times over, 2.8 hours", benchmark.loop_video(joined_path, 40)),
    ):
        usage = benchmark.train(path, benchmark.directory / "long.safetensors")
        print_row(name, usage, f"{measure_command(*DECODE_COMMAND, path).wall_s:.2f} s")


def measure_methods(benchmark: SpeedBenchmark) -> None:
    model = benchmark.directory / "method.safetensors"
    print_header("Method", "Training on Ped2", "Scoring 2,000 frames")
    for method in (name for name, entry in METHODS.items() if entry.video_class_path):
        extra_options = (
            ("--unlabeled", benchmark.ped2 / "test") if METHODS[method].required_datasets else ()
        )
        training_usage = benchmark.train(
            benchmark.ped2 / "train", model, "--method", method, *extra_options
        )
        print_row(
            method,
            training_usage,
            benchmark.score(benchmark.create_busy_video(2000), "--no-overlay", model=model),
        )


def measure_stills(benchmark: SpeedBenchmark) -> None:
    """Train on CIFAR-10's 2,200 training images, and score MNIST's 10,000 test images."""
    photos, digits = (unpack_image_dataset(benchmark.options, name) for name in ("cifar", "mnist"))
    model = benchmark.directory / "method.safetensors"
    print_header("Method", "Training on 2,200 stills", "Scoring 10,000")
    for method, entry in METHODS.items():
        extra_options = ("--unlabeled", photos / "test") if entry.required_datasets else ()
        training_usage = benchmark.train(
            photos / "train", model, "--stills", "--method", method, *extra_options
        )
        print_row(method, training_usage, benchmark.score(digits / "test", model=model))


def store_synthetic_day(results: Path) -> None:
    scores = np.random.default_rng(0).random(10**6) * 0.9 + (np.arange(10**6) % 1000 < 30)
    store_result(results, "/day.mp4", scores.round(4).tolist())


def measure_stored_results(benchmark: SpeedBenchmark) -> None:
    """Use a million synthetic scores with 1,000 events, and no source video to export."""
    results, labels = benchmark.directory / "million", benchmark.directory / "million.csv"
    if not results.exists():
        with ProcessPoolExecutor(1) as executor:  # a child's peak memory starts from its parent's
            executor.submit(store_synthetic_day, results).result()
        labels.write_text(
            "clip,start_frame,end_frame\n"
            + "".join(f"day,{n},{n + 40}\n" for n in range(0, 10**6, 2000))
        )
    print_header("Command", "Time and memory")
    print_row(
        "vad eval, a million frames",
        measure_command(*VAD_COMMAND, "eval", "--gt", labels, "--scores", results),
    )
    print_row(
        "vad report, a million frames",
        measure_command(*VAD_COMMAND, "report", results, "--gt", labels),
    )
    print_row("vad --help", f"{measure_command(*VAD_COMMAND, '--help').wall_s:.2f} s")


def measure_live(benchmark: SpeedBenchmark) -> None:
    print_header("vad watch, 30 s of 1080p at 25 frames a second", "Fraction of one core", "Memory")
    path_options = ("--model", benchmark.model, "--out", benchmark.output_directory)
    for name, split in (("normal", "train"), ("events throughout", "test")):
        usage = measure_command(
            *VAD_COMMAND, "watch", benchmark.create_busy_video(750, 1080, 25, split), *path_options
        )
        print_row(name, f"{usage.cpu_s / usage.wall_s:.0%}", f"{usage.megabytes} MB")
    lines = check_output(
        [*VAD_COMMAND, "watch", benchmark.create_busy_video(750, 1080, 25), *path_options]
    ).splitlines()
    delays = [
        datetime.fromisoformat(alert["time"]) - datetime.fromisoformat(alert["start_time"])
        for alert in map(json.loads, lines)
        if alert["event"] == "start"
    ]
    print(
        f"\nFrom an event's first frame to its alert: at most {max(delays).total_seconds():.1f} s"
    )


def main() -> None:
    parts = {
        "peers": compare_peers,
        "day": measure_day,
        "limits": compare_codec_limits,
        "inputs": measure_inputs,
        "commands": measure_commands,
        "training": measure_training,
        "methods": measure_methods,
        "stills": measure_stills,
        "stored": measure_stored_results,
        "live": measure_live,
    }
    options = parse_arguments(create_parser(__doc__, list(parts)))
    for name in options.parts:
        parts[name](SpeedBenchmark(options))


if __name__ == "__main__":
    main()
