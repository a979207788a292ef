"""Each method's default score separates an obvious anomaly, in images and in video."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import vadcli
from benchmarks.common import write_video
from tests.helpers import read_csv_rows, write_sample_stills
from vadcli.methods import METHODS

SHORT_TRAINING_SETTINGS = {
    "rd": {"steps": 240},
    "rd-paper": {"steps": 300},
    "svdd": {"steps": 40, "pretrain_steps": 40},
    "ulsif": {"steps": 60},
    "membership": {"steps": 60},
}


def compute_ring_auc(vad):
    """Score the images in new/ and return the AUC with the rings as anomalies."""
    vad("score", "new")
    rows = read_csv_rows("results/new/scores.csv")
    Path("labels.csv").write_text(
        "file,label\n" + "".join(f"{row['file']},{'ring' in row['file']:d}\n" for row in rows)
    )
    metrics = json.loads(vad("eval", "--gt", "labels.csv", "--json").stdout)
    assert metrics["frames"] == len(list(Path("new").iterdir()))
    return metrics["frame_auc"]


@pytest.mark.parametrize("method", METHODS)
def test_separates_anomalous_images(vad, method):
    for shape in ("t", "l"):
        write_sample_stills(f"normal/{shape}", shape, 60)
        write_sample_stills("new", shape, 15, seed=1)
        write_sample_stills("mixed", shape, 30, seed=2)
    write_sample_stills("new", "ring", 10)
    write_sample_stills("mixed", "ring", 15, seed=3)
    for shape in ("ring", "dot"):
        write_sample_stills(f"other/{shape}", shape, 10, seed=4)
    auxiliary_data = {"ulsif": {"unlabeled": "mixed"}, "membership": {"reference": "other"}}.get(
        method, {}
    )
    vadcli.train(
        "normal", stills=True, method=method, **SHORT_TRAINING_SETTINGS[method], **auxiliary_data
    )
    assert compute_ring_auc(vad) > 0.85
    rows = read_csv_rows("results/new/scores.csv")
    assert list(rows[0]) == ["file", "score", "anomalous", *["class"] * (method == "membership")]
    assert Image.open("results/new/unusual.jpg").width > 1000
    if method == "membership":
        assert all(row["class"] == row["file"][0] for row in rows if "ring" not in row["file"])
    assert Path("models/model.png").exists() == (method == "rd-paper")


@pytest.mark.parametrize(
    ("backbone", "mode"), [({}, "RGB"), ({}, "L"), ({"backbone": "none"}, "L")]
)
def test_scoring_photographs_downloads_nothing(vad, monkeypatch, backbone, mode):
    write_sample_stills("normal", "t", 30)
    write_sample_stills("new", "t", 10, seed=1)
    write_sample_stills("new", "ring", 10)
    for path in Path().glob("*/*.png"):
        Image.open(path).convert(mode).resize((96, 80)).save(path)
    if not backbone:
        vadcli.train("normal", stills=True, steps=30)
    monkeypatch.delattr("vadcli.networks.backbone._find_weights_file")
    if backbone:
        vadcli.train("normal", stills=True, steps=30, **backbone)
    assert compute_ring_auc(vad) > 0.85


def write_street_video(path, frame_count, seed, cart_frames=range(0)):
    """Write a video of pedestrians, with a fast, striped cart in `cart_frames`."""
    rng = np.random.default_rng(seed)
    starts, rows = rng.integers(120, size=3), (8, 28, 48)
    images = np.full((frame_count, 90, 120), 150.0)
    for frame, image in enumerate(images):
        for start, row in zip(starts, rows, strict=True):
            left = (start + frame) % 130 - 5
            cv2.rectangle(image, (left, row), (left + 4, row + 18), 70, -1)
        if frame in cart_frames:
            left = 6 * frame % 80
            for stripe, gray_level in enumerate((250, 10) * 3):
                top = 20 + 5 * stripe + frame % 4
                cv2.rectangle(image, (left, top), (left + 40, top + 4), gray_level, -1)
    return write_video(Path(path), images + rng.normal(0, 1, images.shape), 10)


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("street")
    write_street_video(directory / "normal.mp4", 300, seed=0)
    write_street_video(directory / "mixed.mp4", 200, seed=1, cart_frames=range(30, 130))
    write_street_video(directory / "new.mp4", 160, seed=2, cart_frames=range(100, 160))
    return directory


@pytest.mark.parametrize(
    "method", [method for method, entry in METHODS.items() if entry.video_class_path]
)
def test_separates_anomalous_frames(video_directory, method):
    auxiliary_data = {"unlabeled": video_directory / "mixed.mp4"} if method == "ulsif" else {}
    vadcli.train(
        video_directory / "normal.mp4",
        method=method,
        **SHORT_TRAINING_SETTINGS[method],
        **auxiliary_data,
    )
    vadcli.score(video_directory / "new.mp4", overlay=False)
    Path("labels.csv").write_text("clip,start_frame,end_frame\nnew,100,159\n")
    assert vadcli.evaluate("labels.csv").frame_auc > 0.9
