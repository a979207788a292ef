import shutil
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch

from vadcli import VadError
from vadcli.networks.backbone import Backbone, load_backbone_weights

MOBILENET = "timm/mobilenetv3_small_100.lamb_in1k"
EXPECTED_CHANNEL_MEANS = {  # the last stage's first channels, computed with timm 1.0.32
    MOBILENET: [0.539, -0.821, 2.778, -0.428, -0.278, -0.425],
    "timm/resnet18.a1_in1k": [0.078, 0.676, 0.405, 3.429, 0.256, 3.663],
}


@pytest.mark.parametrize("name", EXPECTED_CHANNEL_MEANS)
def test_outputs_match_timm(name):
    image = (torch.arange(64 * 96 * 3).view(1, 64, 96, 3) * 7919 % 251).float()
    stages = Backbone(load_backbone_weights(name))(image)
    assert (stages[0].shape[2:], stages[-1].shape[2:]) == ((8, 12), (4, 6))
    assert stages[-1][0, :6].mean((1, 2)).tolist() == pytest.approx(
        EXPECTED_CHANNEL_MEANS[name], abs=2e-3
    )


def test_directory_and_hub_name_load_the_same_weights():
    Path("weights").mkdir()
    expected = load_backbone_weights(MOBILENET)
    path = huggingface_hub.hf_hub_download(MOBILENET, "model.safetensors", local_files_only=True)
    shutil.copy(path, "weights")
    torch.testing.assert_close(load_backbone_weights("weights"), expected)


def test_unsupported_architecture_is_rejected():
    safetensors.torch.save_file({"x": torch.zeros(1)}, "model.safetensors")
    with pytest.raises(VadError, match="is not timm's MobileNetV3 Small"):
        load_backbone_weights(".")
