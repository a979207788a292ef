"""Event settings persist for each camera in the results directory until the user changes them."""

import shutil
from pathlib import Path

import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, split_sample

ZONE = (0, 0, 40, 40)


def score_clip(path, model=SAMPLE_MODEL_PATH, **options):
    """Score a 1 s clip at `path`, and return its threshold and ignored zones."""
    if not Path(path).exists():
        split_sample("quiet", [path], 1)
    (result,) = vadcli.score(path, model, overlay=False, **options)
    return result.manifest.rules.threshold, result.manifest.roi.ignore


def test_settings_persist_for_scored_and_new_clips_of_the_same_camera(vad):
    score_clip("yard/a.mp4")
    vad("events", "--threshold", 1.3, "--ignore", "0,0,40,40", "--skip", "too fast")
    output = vad("score", "yard", "--model", SAMPLE_MODEL_PATH, "--no-overlay").stdout
    assert 'yard: using the saved settings --threshold 1.3 --ignore 0,0,40,40 --skip "too' in output
    assert "Changed" not in output
    assert score_clip("yard/a.mp4") == score_clip("yard/b.mp4") == (1.3, (ZONE,))
    assert score_clip("gate/c.mp4") == (1, ())
    assert score_clip("yard/a.mp4", camera="garden") == score_clip("yard/a.mp4") == (1.3, (ZONE,))


def test_options_of_score_change_the_saved_settings():
    assert score_clip("yard/a.mp4", threshold=1.3, ignore=[ZONE]) == (1.3, (ZONE,))
    assert score_clip("yard/a.mp4", threshold=0.8) == score_clip("yard/a.mp4") == (0.8, (ZONE,))
    assert score_clip("yard/a.mp4", ignore=[]) == score_clip("yard/a.mp4") == (0.8, ())


def test_events_on_a_subdirectory_saves_settings_for_its_camera_only():
    score_clip("yard/a.mp4")
    score_clip("gate/b.mp4")
    vadcli.recut("results/a", threshold=1.3)
    assert (score_clip("yard/a.mp4"), score_clip("gate/b.mp4")) == ((1.3, ()), (1, ()))


def test_latest_change_applies_whether_made_to_the_model_or_to_the_results():
    model = shutil.copy(SAMPLE_MODEL_PATH, "model")
    score_clip("yard/a.mp4", model)
    vadcli.recut(threshold=1.3, ignore=[ZONE])
    vadcli.update(model, skip=["too fast"], overwrite=True)
    assert score_clip("yard/a.mp4", model) == (1.3, (ZONE,))
    vadcli.update(model, threshold=1.1, overwrite=True)
    assert score_clip("yard/a.mp4", model) == score_clip("yard/a.mp4", model) == (1.1, (ZONE,))
    vadcli.update(model, threshold=1.2, overwrite=True)
    vadcli.recut(threshold=0.9)
    assert score_clip("yard/a.mp4", model) == (0.9, (ZONE,))
    vadcli.update(model, skip=[], overwrite=True)
    assert score_clip("yard/a.mp4", model) == (0.9, (ZONE,))


def test_saved_zones_are_scaled_to_the_frame_size_of_the_model():
    score_clip("yard/a.mp4", ignore=[ZONE])
    path = Path("results/settings.vad.json")
    path.write_text(path.read_text().replace(" 480,", " 240,"))
    assert score_clip("yard/a.mp4") == (1, ((0, 0, 80, 40),))


@pytest.mark.parametrize(
    ("valid_text", "invalid_text"),
    [("{", ""), (": 1.3", ': "high"'), (": 1.3", ": -1"), ("threshold", "unknown")],
)
def test_damaged_settings_file_is_reported(valid_text, invalid_text):
    score_clip("yard/a.mp4", threshold=1.3)
    path = Path("results/settings.vad.json")
    path.write_text(path.read_text().replace(valid_text, invalid_text))
    with pytest.raises(vadcli.VadError, match=r"settings\.vad\.json: damaged"):
        score_clip("yard/a.mp4")
