"""Zones and skipped reasons, on a model and on stored results."""

from pathlib import Path

import numpy as np
from PIL import Image

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, get_sample_path, read_csv_rows
from vadcli.models.model import load_model

NAMES = ("bag", "lawn", "runner")


def list_clips_with_events():
    return [result.clip for result in vadcli.load_results("results") if result.events]


def test_smaller_zone_never_scores_higher_and_none_restores_the_scores(vad):
    vadcli.score([get_sample_path(name) for name in NAMES], SAMPLE_MODEL_PATH, overlay=False)
    unfiltered_rows = {name: read_csv_rows(f"results/{name}/scores.csv") for name in NAMES}
    previous_scores = np.inf
    for options, expected in (
        ("--watch 0,0,480,320", ["bag", "lawn", "runner"]),
        ("--watch 0,150,480,170", ["bag", "runner"]),
        ("--watch 200,150,200,170", ["bag", "runner"]),
        ("--ignore 0,170,480,150", []),
    ):
        vad("events", *options.split())
        scores = np.concatenate([result.scores.score for result in vadcli.load_results("results")])
        assert (scores <= previous_scores + 1e-3).all()
        assert list_clips_with_events() == expected
        previous_scores = scores
    assert "--watch, --ignore" in vad("events", "--watch", "none", "--ignore", "none").stdout
    assert {name: read_csv_rows(f"results/{name}/scores.csv") for name in NAMES} == unfiltered_rows


def test_a_reason_is_skipped_by_every_command_without_scoring_again(vad):
    paths = [get_sample_path(name) for name in NAMES]
    vad("score", *paths, "--model", SAMPLE_MODEL_PATH, "--no-overlay", "--skip", "Too-Fast")
    assert list_clips_with_events() == ["bag", "lawn"]
    assert all(result.is_reused for result in vadcli.score(paths, SAMPLE_MODEL_PATH, overlay=False))
    assert list_clips_with_events() == ["bag", "lawn"]  # the setting persists until it is changed
    assert all(
        result.is_reused
        for result in vadcli.score(paths, SAMPLE_MODEL_PATH, overlay=False, skip=[])
    )
    assert list_clips_with_events() == ["bag", "lawn", "runner"]
    roi_options = ["--skip", "where nobody goes", "--skip", "unfamiliar object"]
    roi_options += ["--ignore", "270,220,60,50"]
    vad("train", "--from", SAMPLE_MODEL_PATH, "--model", "models/model.safetensors", *roi_options)
    vad("score", *paths, "--no-overlay")
    assert list_clips_with_events() == ["runner"]
    assert "not too slow: camera blinded," in vad("events", "--skip", "too slow", status=2).stderr


def test_zones_and_the_threshold_are_kept_in_the_model(vad):
    mask = np.zeros((160, 240), np.uint8)
    mask[80:] = 255
    Image.fromarray(mask).save("mask.png")
    zones = ("--watch", "mask.png", "--ignore", "0,0,240,320", "--threshold", 1.5)
    vad("train", "--normal", get_sample_path("quiet"), "--steps", 5, "--backbone", "none", *zones)
    Path("mask.png").unlink()
    model = load_model("models/model.safetensors")
    assert (model.threshold, list(model.detectors)) == (1.5, ["motion", "traffic", "camera"])
    assert model.roi.compute_cell_mask()[24:, 36:].all()
    assert model.roi.compute_cell_mask().mean() == 0.25
