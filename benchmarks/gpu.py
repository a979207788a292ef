"""On a machine with a CUDA GPU: training time, scoring speed, and agreement with the CPU.

With --backbone DIRECTORY it needs no network.
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

import torch

import vadcli
from benchmarks.common import create_parser, parse_arguments, print_header, print_row

MAX_COPY_COUNT, PILOT_COPY_COUNT = 150, 10
"""Copies of Ped2's test set, which has 2,010 frames."""


def train_on_device(options: argparse.Namespace, device: str) -> Path:
    model_path, start_time = options.work / "gpu" / f"{device}.safetensors", time.perf_counter()
    vadcli.train(options.data / "ped2/train", model_path, device=device, backbone=options.backbone)
    print_row(f"training on Ped2, {device}", f"{time.perf_counter() - start_time:.1f} s")
    return model_path


def detect_events(options: argparse.Namespace, model_path: Path, device: str) -> list[list[tuple]]:
    """Print the AUC on Ped2, and return the frame range and reason of each clip's events."""
    ped2 = options.data / "ped2"
    output_directory = Path(f"{model_path.with_suffix('')}_on_{device}")
    results = vadcli.score(
        ped2 / "test", model_path, output_directory, overlay=False, device=device
    )
    auc = vadcli.evaluate(ped2 / "labels", output_directory).frame_auc
    print_row(f"AUC, trained on {model_path.stem}, scored on {device}", auc)
    return [[(x.start_frame, x.end_frame, x.reason) for x in result.events] for result in results]


def measure_throughput(options: argparse.Namespace, model_path: Path, copy_count: int) -> float:
    """Score `copy_count` copies of Ped2's test set, and return the seconds that it took."""
    directory = options.work / "gpu" / "archive"
    shutil.rmtree(directory, ignore_errors=True)
    for index in range(copy_count):
        copy_directory = directory / "videos" / str(index)
        shutil.copytree(options.data / "ped2/test", copy_directory, copy_function=shutil.copyfile)
    start_time = time.perf_counter()
    results = vadcli.score(
        directory / "videos", model_path, directory / "results", overlay=False, device="cuda"
    )
    elapsed_s = time.perf_counter() - start_time
    frame_count = sum(result.manifest.frame_count for result in results)
    print_row(f"scoring {frame_count:,} frames of 360x240", f"{frame_count / elapsed_s:,.0f} fps")
    return elapsed_s


def main() -> None:
    parser = create_parser(__doc__, ["agreement", "speed"])
    parser.add_argument("--backbone", metavar="DIRECTORY", help="as for vad train")
    parser.add_argument(
        "--time-budget",
        type=float,
        default=270,
        metavar="SECONDS",
        help="score fewer than 300,000 frames if the whole run would take longer",
    )
    options = parse_arguments(parser)
    deadline = time.perf_counter() + options.time_budget
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA GPU")
    shutil.rmtree(options.work / "gpu", ignore_errors=True)
    print_header(torch.cuda.get_device_name(), "Measured")
    gpu_model_path, is_consistent = train_on_device(options, "cuda"), True
    if "agreement" in options.parts:
        for model_path in (gpu_model_path, train_on_device(options, "cpu")):
            cpu_events = detect_events(options, model_path, "cpu")
            is_consistent &= cpu_events == detect_events(options, model_path, "cuda")
        print_row("the same events on both devices", is_consistent)
    if "speed" in options.parts:
        copy_s = measure_throughput(options, gpu_model_path, PILOT_COPY_COUNT) / PILOT_COPY_COUNT
        copy_count = min(MAX_COPY_COUNT, int((deadline - time.perf_counter()) / copy_s))
        if copy_count > PILOT_COPY_COUNT:
            measure_throughput(options, gpu_model_path, copy_count)
    sys.exit(not is_consistent)


if __name__ == "__main__":
    main()
