"""Properties that every registered method must have, for each input type that it supports."""

from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers import (
    get_sample_path,
    read_csv_rows,
    read_sample_frames,
    write_sample_stills,
)
from vadcli.methods import DEFAULT_BACKBONE, METHODS, RdSettings
from vadcli.models.model import load_model
from vadcli.networks import optimization
from vadcli.networks.backbone import load_backbone_weights
from vadcli.networks.feature_extractor import FeatureExtractor, fit_projection
from vadcli.networks.memory_bank import (
    concatenate_banks,
    create_bank,
    select_coreset,
)
from vadcli.networks.nearest_neighbors import NearestNeighborSearch
from vadcli.networks.patch_dataset import Block, PatchDataset
from vadcli.networks.protocol import InputSpec, Method, TrainingData
from vadcli.networks.rd import Rd
from vadcli.networks.samples import ImageDataset, encode_context

VIDEO_METHODS = [method for method, entry in METHODS.items() if entry.video_class_path]
CASES = [(method, False) for method in VIDEO_METHODS] + [(method, True) for method in METHODS]


def build_training_options(method, steps):
    return [
        "--method",
        method,
        "--steps",
        steps,
        *(["--pretrain-steps", steps] * (method == "svdd")),
    ]


@pytest.mark.parametrize("method", VIDEO_METHODS)
def test_seed_determines_the_video_model(vad, method):
    auxiliary_options = ["--unlabeled", get_sample_path("lawn")] * (method == "ulsif")
    for model, seed in (("a", 1), ("b", 1), ("c", 2)):
        vad(
            "train",
            "--normal",
            get_sample_path("quiet"),
            "--model",
            model,
            "--seed",
            seed,
            *build_training_options(method, 6),
            *auxiliary_options,
        )
    assert Path("a").read_bytes() == Path("b").read_bytes() != Path("c").read_bytes()
    vad("score", get_sample_path("runner"), "--model", "a", "--no-overlay")
    scores = np.array([float(row["score"]) for row in read_csv_rows("results/runner/scores.csv")])
    assert len(scores) == 140
    assert np.isfinite(scores).all()


def test_pretrained_backbone_is_stored_in_the_model(vad, monkeypatch):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("microsoft/resnet-50")
    except OSError:
        pytest.skip("microsoft/resnet-50 cannot be downloaded")
    for shape in ("t", "ring"):
        write_sample_stills(f"normal/{shape}", shape, 10)
        write_sample_stills(f"reference/{shape}", "l", 5)
        write_sample_stills("new", shape, 3, seed=1)
    options = ("--backbone", "microsoft/resnet-50", "--reference", "reference")
    vad(
        "train",
        "--stills",
        "--normal",
        "normal",
        *build_training_options("membership", 60),
        *options,
    )
    monkeypatch.delattr(
        "vadcli.baselines.transformers_backbone.TransformersBackbone.load_pretrained_weights"
    )
    vad("score", "new")
    assert [row["class"] for row in read_csv_rows("results/new/scores.csv")] == ["ring"] * 3 + [
        "t"
    ] * 3
    assert load_model("models/model.safetensors").network.input_spec.reference_class_count == 2


@pytest.mark.parametrize("score", ["drx", "dx", "error"])
def test_whole_frame_scores_match_patch_scores(score):
    torch.manual_seed(0)
    network = Rd(RdSettings(score=score), InputSpec()).eval()
    frames = torch.from_numpy(read_sample_frames("runner")[50:64:2, 140:290, :210].copy())
    windows = frames.unfold(0, 3, 1).movedim(-1, 1)
    context = encode_context(torch.rand(9, 1), torch.rand(13), 1 + torch.rand(5, 1, 1, 2))
    active_mask = torch.rand(5, 9, 13) < 0.3
    active_mask[:2, :3] = active_mask[2:4] = False
    with torch.no_grad():
        frame_scores = network.score_windows(windows, context, active_mask)[active_mask]
        patch_scores = Method.score_windows(network, windows, context, active_mask)[active_mask]
    assert frame_scores.std() > 1e-3
    torch.testing.assert_close(frame_scores, patch_scores, atol=1e-5, rtol=1e-4)


def test_fused_layers_compute_d_of_r_of_x():
    torch.manual_seed(0)
    network, x = Rd(RdSettings(), InputSpec()).eval(), torch.randn(6, 4, 45, 60)
    with torch.no_grad():
        reconstruction = network.reconstructor.decode(network.reconstructor.encode(x))
        expected = network.discriminator.compute_features(
            network.discriminator.input_conv(reconstruction)
        )
        torch.testing.assert_close(network._compute_features(x), expected, atol=1e-5, rtol=1e-4)
    assert expected.std() > 1e-2


class SingleDeviceMode(TorchDispatchMode):
    """Simulates a GPU's device checks. The meta device alone would accept CPU operands."""

    sync_count = operation_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operation_count += 1
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if operation is torch.ops.aten._local_scalar_dense.default and tensors[0].is_meta:
            self.sync_count += 1
            return 0.5
        devices = {tensor.device.type for tensor in tensors if tensor.ndim}
        assert len(devices) <= 1, f"{operation} mixes devices"
        return operation(*args, **(kwargs or {}))


@cache
def build_meta_patch_dataset():
    images = [frame[200:320, :180].copy() for frame in read_sample_frames("quiet")]
    block = Block(0, [index / 10 for index in range(len(images))], images)
    return PatchDataset([block], 0.2, torch.device("meta"))


def build_on_meta_device(method, is_image_model):
    entry, meta = METHODS[method], torch.device("meta")
    settings = entry.settings_class(steps=3, **{"pretrain_steps": 1} if method == "svdd" else {})
    if is_image_model:
        source = ImageDataset(
            torch.zeros(20, 3, 32, 32, dtype=torch.uint8, device=meta),
            torch.zeros(20, dtype=torch.long, device=meta),
        )
    else:
        source = build_meta_patch_dataset()
        assert source.has_motion
    network = entry.build_network(
        settings, InputSpec(True, 3, 32, 2, 2) if is_image_model else InputSpec()
    ).to(meta)
    return network, TrainingData(source, source, source)


@pytest.mark.parametrize(("method", "is_image_model"), CASES)
def test_all_tensors_stay_on_the_device(method, is_image_model, monkeypatch):
    # A dispatch mode is thread-local, so prefetching is disabled.
    monkeypatch.setattr("vadcli.networks.devices.prefetch", lambda items, _: nullcontext(items))
    network, data = build_on_meta_device(method, is_image_model)
    with SingleDeviceMode() as mode:
        network.fit(data)
        if network.requires_refinement:
            network.refine(data)
        scores = network.eval().score(data.normal.sample(4))
    assert scores.is_meta
    assert scores.shape == (4, len(network.reasons))
    assert mode.sync_count == 0 or method == "rd-paper"  # its stopping rule synchronizes


def test_feature_extractor_stays_on_the_device():
    weights = load_backbone_weights(DEFAULT_BACKBONE)
    extractor = FeatureExtractor(weights, fit_projection(weights), center_weight=0.1).to("meta")
    with SingleDeviceMode() as mode:
        embeddings = extractor(torch.zeros(2, 64, 96, 3, dtype=torch.uint8, device="meta"))
    assert (embeddings.is_meta, embeddings.shape[:3], mode.sync_count) == (True, (2, 4, 6), 0)


def test_coreset_selection_and_search_stay_on_the_device():
    embeddings = torch.zeros(10, 24, 8, device="meta")
    with SingleDeviceMode() as mode:
        existing = select_coreset(create_bank(embeddings, 0, 0), 4)
        bank = concatenate_banks(
            [existing, select_coreset(create_bank(embeddings, 1, 1), 2, existing)]
        )
        shared_indices = torch.arange(5, device="meta")
        search = NearestNeighborSearch(bank.embeddings, bank.folds == 1, shared_indices, "meta")
        distances = search(embeddings)
    assert (distances.is_meta, distances.shape, mode.sync_count) == (True, (10, 24), 0)


def test_single_device_mode_detects_a_cpu_tensor():
    network, data = build_on_meta_device("rd", is_image_model=False)
    network.discriminator.hidden_convs.to_empty(device="cpu")
    with SingleDeviceMode(), pytest.raises(AssertionError, match="mixes devices"):
        network.score(data.normal.sample(4))


def test_cuda_graph_replay_needs_few_host_operations(monkeypatch):
    """CUDA graphs are mocked, so only the operations outside the graph are counted."""
    counts_at_replay = []
    for attribute in ("graph", "stream", "Stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, attribute, lambda *_, **__: nullcontext())
    graph = SimpleNamespace(replay=lambda: counts_at_replay.append(mode.operation_count))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr("vadcli.networks.rd.minimize_loss", optimization._minimize_with_cuda_graph)
    monkeypatch.setattr(
        "vadcli.networks.rd.create_adam", torch.optim.SGD
    )  # Adam is capturable only on GPUs
    network, data = build_on_meta_device("rd", False)
    with SingleDeviceMode() as mode:
        network._train_networks(data, 206, 1e-3, tolerate_label_noise=True)
    assert len(counts_at_replay) == 203
    assert (counts_at_replay[-1] - counts_at_replay[0]) / 202 < 20
