"""An object that stays for minutes, scored with the real detectors."""

from pathlib import Path

import numpy as np

import vadcli
from benchmarks.common import write_video
from tests.helpers import SAMPLE_MODEL_PATH, box_contains, read_csv_rows, read_sample_rgb

FPS, ARRIVAL_S, DURATION_S = 1, 20, 330


def test_object_that_stays_is_one_event_that_remains_open():
    background = np.median(read_sample_rgb("day1")[::10], 0).astype(np.uint8)
    with_object = background.copy()
    with_object[230:270, 200:250] = (200, 30, 30)
    random = np.random.default_rng(0)  # without noise, the camera would be reported as frozen
    images = (with_object if n >= ARRIVAL_S * FPS else background for n in range(DURATION_S * FPS))
    frames = (image + random.normal(0, 3, (*image.shape[:2], 1)) for image in images)
    (result,) = vadcli.score(
        write_video(Path("clip.mp4"), frames, FPS), SAMPLE_MODEL_PATH, overlay=False
    )
    (row,) = read_csv_rows(result.folder / "events.csv")
    assert row["still_there"] == "1"
    assert abs(float(row["start_s"]) - ARRIVAL_S) < 10
    assert int(row["end_frame"]) == DURATION_S * FPS - 1
    assert box_contains(result.events[0].box, 225, 250)
    assert result.scores.score[-1] < 1
