import json
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, get_sample_path
from vadcli.models.model import load_model
from vadcli.models.storage import compute_model_id


@pytest.fixture(scope="module")
def contents():
    return load_model(SAMPLE_MODEL_PATH).to_contents()


def test_saving_and_loading_preserve_the_model():
    model_id = load_model(SAMPLE_MODEL_PATH).save("first")
    model = load_model("first")
    assert model.id == model_id == model.save("second")
    assert Path("first").read_bytes() == Path("second").read_bytes()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("threshold", -1),
        ("camera.fps", "fast"),
        ("camera.step_s", 0),
        ("camera.source_size", [480]),
        ("camera.lens", "wide"),
        ("roi.watch", [[1, 2, 3]]),
        ("appearance.width", 0),
        ("history.events_per_day", None),
        ("thresholds", {}),
        ("method", None),
        ("appearance", None),
    ],
    ids=str,
)
def test_invalid_header_value_names_the_file_and_the_field(contents, field, value):
    header = json.loads(json.dumps(contents.to_json_object()))
    *parents, name = field.split(".")
    reduce(getitem, parents, header)[name] = value
    tensors = {key: np.asarray(values, order="C") for key, values in contents.tensors.items()}
    header["id"] = compute_model_id(header, tensors)
    safetensors.numpy.save_file(tensors, "edited", {"vad": json.dumps(header)})
    with pytest.raises(vadcli.VadError, match=rf"^edited: .*{name}"):
        load_model("edited")


def test_damaged_foreign_and_newer_models_give_a_one_line_error(vad):
    content = bytearray(SAMPLE_MODEL_PATH.read_bytes())
    Path("truncated").write_bytes(content[:5000])
    content[-1000] ^= 1
    Path("flipped").write_bytes(content)
    safetensors.numpy.save_file({"x": np.zeros(1)}, "foreign")
    safetensors.numpy.save_file({"x": np.zeros(1)}, "newer", {"vad": json.dumps({"format": 99})})
    causes = {
        "truncated": "damaged",
        "flipped": "checksum",
        "foreign": "not a model",
        "newer": "newer vad",
        "missing": "no such model",
    }
    for name, cause in causes.items():
        result = vad("score", get_sample_path("quiet"), "--model", name, status=1)
        (line,) = result.stderr.splitlines()
        assert line.startswith(f"error: {name}: ")
        assert cause in line
