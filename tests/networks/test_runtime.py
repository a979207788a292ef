import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from torch import nn

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, get_sample_path
from vadcli.detectors.motion import MotionDetector
from vadcli.models.model import load_model
from vadcli.models.storage import read_model_file, write_model_file
from vadcli.networks.runtime import GRAPH_PREFIX, NetworkRunner

INPUT = np.ones((3, 2), np.float32)


@pytest.fixture(scope="module")
def exported_model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model"
    load_model(SAMPLE_MODEL_PATH).save(path)
    return path


def create_runner(graphs, weight=1.0, description="linear"):
    def build_module():
        module = nn.Linear(2, 1, bias=False)
        nn.init.constant_(module.weight, weight)
        return module

    return NetworkRunner(build_module, description, {"weight": np.array(weight)}, graphs, "cpu")


def test_graph_is_used_only_with_its_own_weights_and_settings():
    (name,) = create_runner({}).export_graph((INPUT, [0]))
    (other_graph,) = create_runner({}, weight=5.0).export_graph((INPUT, [0])).values()
    graphs = {name: other_graph}  # its output shows whether it is used
    assert create_runner(graphs)(INPUT[:1]) == 10
    assert create_runner(graphs, weight=2.0)(INPUT[:1]) == 4
    assert create_runner(graphs, description="other")(INPUT[:1]) == 2
    assert name not in create_runner(graphs, weight=2.0).export_graph((INPUT, [0]))


@pytest.mark.parametrize("field", ["data_location", "domain", "functions", "g"])
def test_graph_with_external_data_or_custom_operators_is_rejected(field):
    ((name, content),) = create_runner({}).export_graph((INPUT, [0])).items()
    model = onnx.load_model_from_string(content.tobytes())
    match field:
        case "data_location":
            onnx.save_model(model, "graph", save_as_external_data=True, size_threshold=0)
        case "domain":
            model.graph.node[0].domain = "com.microsoft"
        case "functions":
            model.functions.add(name="custom")
        case "g":
            model.graph.node[0].attribute.add().g.name = "body"
    runner = create_runner({name: np.frombuffer(model.SerializeToString(), np.uint8)})
    with pytest.raises(vadcli.VadError, match=f"forbidden field {field}"):
        runner(INPUT)


def test_damaged_graph_raises_vad_error():
    (name,) = create_runner({}).export_graph((INPUT, [0]))
    with pytest.raises(vadcli.VadError, match=name):
        create_runner({name: np.full(9, 255, np.uint8)})(INPUT)


def test_graphs_do_not_duplicate_the_weights(exported_model_path):
    tensors = read_model_file(exported_model_path)[0].tensors
    assert sum(v.size for k, v in tensors.items() if GRAPH_PREFIX in k) < 200_000


def test_graphs_and_torch_give_the_same_scores(exported_model_path):
    """If the sample model's stored graphs differ, `_GRAPH_VERSION` must be increased."""
    contents, _ = read_model_file(exported_model_path)
    tensors = {k: v for k, v in contents.tensors.items() if GRAPH_PREFIX not in k}
    assert len(contents.tensors) == len(tensors) + 3
    write_model_file(
        plain_path := exported_model_path.with_name("plain"), contents._replace(tensors=tensors)
    )
    actual, expected = (
        vadcli.score(get_sample_path("runner"), path, path.name, overlay=False, device="cpu")[0]
        for path in (exported_model_path, plain_path)
    )
    assert expected.events
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-2)


@pytest.mark.parametrize("score", ["drx", "dx", "error"])
def test_motion_graphs_match_torch_at_any_size(exported_model_path, score):
    base, random = load_model(exported_model_path).motion, np.random.default_rng(0)
    settings = replace(base.settings, options=base.settings.options | {"score": score})
    weights = {k: v for k, v in base.get_arrays().items() if not k.startswith(GRAPH_PREFIX)}
    plain = MotionDetector(base.camera, weights, settings)
    exported = MotionDetector(base.camera, plain.get_arrays(), settings)
    for count, rows, columns in [(1, 1, 1), (5, 3, 8)]:
        windows = random.integers(90, 160, (count, 3, 15 * rows + 15, 15 * columns + 15), np.uint8)
        inputs = (
            windows,
            random.uniform(0.1, 0.3, (count, 2)),
            np.ones((count, rows, columns), bool),
        )
        actual, expected = (x._run_network(x._scorer, *inputs) for x in (exported, plain))
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        actual, expected = (x._embedder(windows[..., :30, :30]) for x in (exported, plain))
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_scoring_on_the_cpu_does_not_import_torch_or_enable_telemetry(
    exported_model_path, monkeypatch
):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    code = (
        "import os, sys, vadcli, vadcli.api.watch, vadcli.api.frame_scorer;"
        "assert vadcli.score(*sys.argv[1:], overlay=False, device='cpu')[0].events;"
        "assert not {'torch', 'scipy', 'skimage', 'matplotlib'} & set(sys.modules);"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    command = [sys.executable, "-c", code, get_sample_path("runner"), exported_model_path]
    subprocess.run(command, check=True)
