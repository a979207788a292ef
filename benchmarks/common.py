"""Options, table output and video I/O for all benchmarks. docs/figures.md describes the data."""

import argparse
import logging
import os
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from vadcli.settings import DEFAULT_DEVICE

IMAGE_DATASETS = {"mnist": "mnist.npz", "cifar": "cifar10_subset.npz"}
DEFAULT_WORK_DIRECTORY = Path("build/benchmarks")


def create_parser(description: str, parts: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.set_defaults(all_parts=list(parts))
    data = os.environ.get("VAD_DATA")
    parser.add_argument("--data", type=Path, default=data, required=not data, help="or $VAD_DATA")
    parser.add_argument(
        "--work", type=Path, default=DEFAULT_WORK_DIRECTORY, help="for inputs, models and caches"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--reuse", action="store_true", help="keep the models of an earlier run")
    return parser


def create_video_parser(description: str, parts: Sequence[str]) -> argparse.ArgumentParser:
    """Like `create_parser`, with the options of benchmarks that use the scoreboard's models."""
    parser = create_parser(description, parts)
    parser.add_argument("--device", default=DEFAULT_DEVICE, help="as for vad train and vad score")
    parser.add_argument("--backbone", metavar="DIRECTORY", help="as for vad train")
    parser.add_argument("--retrain", action="store_true", help="ignore the cached R and D weights")
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """A part such as `umn` selects every part under it, such as `umn/lawn`."""
    options = parser.parse_args()
    selected = []
    for name in options.parts:
        if not (matches := [x for x in options.all_parts if name in (x, x.split("/")[0])]):
            parser.error(f"unknown part: {name}")
        selected += matches
    options.parts = list(dict.fromkeys(selected)) or options.all_parts
    options.work.mkdir(parents=True, exist_ok=True)
    suppress_warnings()
    return options


def suppress_warnings() -> None:
    logging.getLogger("vadcli").setLevel(logging.ERROR)


def get_model_path(options: argparse.Namespace, camera: str, seed: int) -> Path:
    """Return the path of the scoreboard's model, which has the default settings."""
    return options.work / "scoreboard" / camera / f"seed{seed}.safetensors"


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    texts = (f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def read_video(path: Path, pixel_format: str = "gray") -> tuple[np.ndarray, int]:
    """Return all frames and the frame rate."""
    with av.open(path) as container:
        frames = [frame.to_ndarray(format=pixel_format) for frame in container.decode(video=0)]
        return np.stack(frames), round(float(container.streams.video[0].average_rate))


def write_video(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    times: Sequence[float] = (),
    **x264_options: str,
) -> Path:
    """Encode gray or RGB `frames` as H.264, with `times` in seconds as timestamps if provided."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"crf": "16", "preset": "superfast"} | x264_options
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        stream.codec_context.time_base = time_base = Fraction(1, 30000)
        for index, pixels in enumerate(frames):
            pixels = np.ascontiguousarray(pixels.clip(0, 255), np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "gray" if pixels.ndim == 2 else "rgb24")
            if not index:
                codec = stream.codec_context
                codec.width, codec.height = frame.width, frame.height
            frame = frame.reformat(format="yuv420p", src_color_range="JPEG", dst_color_range="MPEG")
            frame.pts = round((times[index] if len(times) else index / fps) / time_base)
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def unpack_image_dataset(options: argparse.Namespace, name: str) -> Path:
    """Return a directory with the dataset's images in train/<class>/ and test/<class>/."""
    directory = options.work / "stills" / name
    if not (completion_marker := directory / "complete").exists():
        arrays = np.load(options.data / "stills" / IMAGE_DATASETS[name])
        for split in ("train", "test"):
            samples = zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)
            for index, (pixels, label) in enumerate(samples):
                (directory / split / str(label)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(directory / split / str(label) / f"{index}.bmp")
        completion_marker.touch()
    return directory
