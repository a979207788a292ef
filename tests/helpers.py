import csv
import os
import shutil
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import vadcli
from benchmarks.common import write_video
from vadcli.api.tabulate import write_tables
from vadcli.arrays import Size
from vadcli.events.anomaly_map import AnomalyMap, ScoredFrame
from vadcli.events.roi import RoiConfig
from vadcli.results.manifest import MAPS, Manifest
from vadcli.results.maps import MapWriter
from vadcli.results.store import open_transaction
from vadcli.settings import EventRules
from vadcli.video.clips import Fingerprint

ROOT = Path(__file__).parents[1]
SAMPLES_DIRECTORY = ROOT / "sample_videos"
SAMPLE_MODEL_PATH = ROOT / "models" / "sample.safetensors"
VAD_COMMAND = [sys.executable, "-m", "vadcli"]


def get_sample_path(name):
    return SAMPLES_DIRECTORY / ("normal" if name.startswith("day") else "test") / f"{name}.mp4"


@cache
def read_sample_frames(name, pixel_format="gray"):
    with av.open(get_sample_path(name)) as container:
        frames = np.stack(
            [frame.to_ndarray(format=pixel_format) for frame in container.decode(video=0)]
        )
    frames.flags.writeable = False
    return frames


def read_sample_rgb(name):
    return read_sample_frames(name, "rgb24")


def score_frames(frames, fps=10, model=SAMPLE_MODEL_PATH, **video):
    write_video(Path("clip.mp4"), frames, fps, **video)
    return vadcli.score("clip.mp4", model, overlay=False)[0]


def box_contains(box, x, y):
    return box.x <= x <= box.x + box.width and box.y <= y <= box.y + box.height


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def find_program(name):
    """Return the path of a program. If it is missing, skip the test, or fail it in CI."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")
    return path


def run_ffmpeg(*arguments):
    subprocess.run(
        [find_program("ffmpeg"), "-nostdin", "-v", "error", "-y", *map(str, arguments)], check=True
    )


def split_sample(name, paths, duration_s, **x264_options):
    """Write a sample clip as files of `duration_s`, and return the `paths` that were written."""
    frames, length = read_sample_rgb(name), round(10 * duration_s)
    parts = zip(paths, range(0, len(frames), length), strict=False)
    return [
        write_video(Path(path), frames[start : start + length], 10, **x264_options)
        for path, start in parts
    ]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_s} s"
        time.sleep(0.01)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def make_scored_frames(scores, fps=10):
    maps, foreground_mask = np.ones((1, 3, 3), np.float32), np.ones((12, 12), bool)
    return [
        ScoredFrame(
            n, round(n / fps, 4), score, AnomalyMap(n, n / fps, score, maps, foreground_mask)
        )
        for n, score in enumerate(scores)
    ]


def store_result(root, source, scores, model="m", name=None):
    """Store a result with these `scores` at 10 fps, in the same way as scoring does."""
    name = name or Path(source).stem
    manifest = Manifest(
        name,
        source,
        Fingerprint(1, 0, 0),
        model,
        EventRules(),
        size=Size(60, 60),
        frame_count=len(scores),
        anomaly_types=("fast",),
        roi=RoiConfig(Size(60, 60)),
    )
    with open_transaction(Path(root), name) as transaction:
        with MapWriter(transaction.staging_directory / MAPS) as maps:
            manifest = write_tables(
                transaction.staging_directory, maps.store_rows(make_scored_frames(scores)), manifest
            )
        transaction.commit(manifest, set())


def write_sample_stills(directory, shape, count, seed=0):
    """Write `count` color images of random sizes. `shape` is t, l, ring or dot."""
    random = np.random.default_rng(seed)
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image, color = np.full((64, 64, 3), 20, np.uint8), random.integers(180, 255, 3).tolist()
        x, y = random.integers(29, 36, 2).tolist()
        if shape in ("ring", "dot"):
            cv2.circle(image, (x, y), 22 if shape == "ring" else 4, color, 9)
        else:
            bar = y - 16 if shape == "t" else y + 16
            cv2.line(image, (x - 14 * (shape == "t"), bar), (x + 14, bar), color, 5)
            cv2.line(image, (x, y - 16), (x, y + 16), color, 5)
        size = random.integers(30, 44, 2).tolist()
        Image.fromarray(image).resize(size).save(f"{directory}/{shape}{index}.png")
