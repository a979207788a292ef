"""The first stages of timm's MobileNetV3 Small and ResNet-18 or 34, run from their weights alone.

timm itself needs torchvision, and takes seconds to import.
"""

from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.errors import VadError, wrap_errors

IMAGENET_MEAN, IMAGENET_STD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)
_WEIGHTS_FILENAME = "model.safetensors"
_MOBILENET_STRIDES = (2, 2, 2, 1, 2)

BackboneWeights = dict[str, Tensor]
"""Convolution weights and biases keyed by timm's names, with batch norm folded in."""


def load_backbone_weights(name: str, stage_count: int = 4) -> BackboneWeights:
    """Load the stem and the first `stage_count` stages from a directory or from Hugging Face."""
    with wrap_errors(f"--backbone {name}", safetensors.SafetensorError):
        weights = safetensors.torch.load_file(_find_weights_file(name))
    layer_names = {key.removesuffix(".weight") for key in weights}
    if {"blocks.0.0.se.conv_reduce", "blocks.5.0.conv"} <= layer_names:
        prefixes = ("conv_stem", *(f"blocks.{stage}." for stage in range(stage_count)))
    elif {"conv1", "layer1.0.conv2"} <= layer_names and "layer1.0.conv3" not in layer_names:
        prefixes = ("conv1", *(f"layer{stage}." for stage in range(1, stage_count)))
    else:
        raise VadError(f"--backbone {name}: is not timm's MobileNetV3 Small, ResNet-18 or 34")
    folded = {}
    for key, kernel in weights.items():
        if key.startswith(prefixes) and kernel.ndim == 4:
            layer = key.removesuffix(".weight")
            folded[key], folded[f"{layer}.bias"] = _fold_batch_norm(weights, layer)
    return folded


def _find_weights_file(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name, _WEIGHTS_FILENAME)
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(name, _WEIGHTS_FILENAME)
        return Path(
            cached
            if isinstance(cached, str)
            else huggingface_hub.hf_hub_download(name, _WEIGHTS_FILENAME)
        )
    except Exception as error:  # the hub's client raises errors of several libraries
        raise VadError(
            f"--backbone {name}: is not a directory, and cannot be downloaded from Hugging Face "
            f"({type(error).__name__}); put its {_WEIGHTS_FILENAME} into a directory and pass "
            "--backbone DIRECTORY, or train without one: --backbone none"
        ) from error


def _fold_batch_norm(weights: Mapping[str, Tensor], layer: str) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of convolution `layer`, fused with its batch norm."""
    kernel = weights[f"{layer}.weight"].float()
    if f"{layer}.bias" in weights:
        return kernel, weights[f"{layer}.bias"]
    block, dot, conv_name = layer.rpartition(".")
    norm_names = {"conv_stem": "bn1", "conv": "bn1", "conv1": "bn1", "conv2": "bn2", "0": "1"}
    has_expansion = f"{block}.conv_pwl.weight" in weights
    order = ("conv_pw", "conv_dw", "conv_pwl") if has_expansion else ("conv_dw", "conv_pw")
    norm = block + dot + (norm_names.get(conv_name) or f"bn{order.index(conv_name) + 1}")
    scale = weights[f"{norm}.weight"] / (weights[f"{norm}.running_var"] + 1e-5).sqrt()
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
    return kernel * scale.view(-1, 1, 1, 1), bias


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = set(weights)
        for name, values in weights.items():
            self.register_buffer(name.replace(".", "/"), values)
        self.register_buffer("mean", values.new_tensor(IMAGENET_MEAN))
        self.register_buffer("std", values.new_tensor(IMAGENET_STD))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the (batch, channels, rows, columns) output of each stage with stride >= 8.

        `images` is (batch, height, width, 3 or 1), in RGB order and in [0, 255].
        """
        images = images.expand(-1, -1, -1, 3)  # broadcasts grayscale to RGB
        # Broadcasting over whole rows is twice as fast as over three channels.
        mean, std = (values.repeat(images.shape[2]) for values in (self.mean, self.std))
        x = (images.flatten(2) - mean).div_(std).view(images.shape).permute(0, 3, 1, 2)
        stages = (
            self._run_mobilenet(x) if "conv_stem.weight" in self._names else self._run_resnet(x)
        )
        return list(stages)[1:]

    def _run_mobilenet(self, x: Tensor) -> Iterator[Tensor]:
        x = functional.hardswish(self._apply_conv(x, "conv_stem", 2), True)
        x = self._apply_conv(x, "blocks.0.0.conv_dw", 2).relu_()
        yield (
            x := self._apply_conv(
                self._apply_squeeze_excitation(x, "blocks.0.0"), "blocks.0.0.conv_pw"
            )
        )
        for stage, stride in enumerate(_MOBILENET_STRIDES[1:], 1):
            activate = functional.relu if stage == 1 else functional.hardswish
            for index, block in enumerate(
                blocks := self._list_blocks(f"blocks.{stage}", "conv_dw")
            ):
                y = activate(self._apply_conv(x, f"{block}.conv_pw"), True)
                y = activate(self._apply_conv(y, f"{block}.conv_dw", 1 if index else stride), True)
                y = self._apply_conv(self._apply_squeeze_excitation(y, block), f"{block}.conv_pwl")
                x = y.add_(x) if y.shape == x.shape else y
            if blocks:
                yield x

    def _run_resnet(self, x: Tensor) -> Iterator[Tensor]:
        x = functional.max_pool2d(self._apply_conv(x, "conv1", 2).relu_(), 3, 2, 1)
        for stage in range(1, 5):
            for index, block in enumerate(blocks := self._list_blocks(f"layer{stage}", "conv1")):
                stride = 2 if stage > 1 and not index else 1
                y = self._apply_conv(
                    self._apply_conv(x, f"{block}.conv1", stride).relu_(), f"{block}.conv2"
                )
                x = y.add_(
                    self._apply_conv(x, f"{block}.downsample.0", 2) if stride > 1 else x
                ).relu_()
            if blocks:
                yield x

    def _list_blocks(self, stage: str, layer: str) -> list[str]:
        names = (f"{stage}.{index}" for index in count())
        return list(takewhile(lambda name: f"{name}.{layer}.weight" in self._names, names))

    def _apply_conv(self, x: Tensor, layer: str, stride: int = 1) -> Tensor:
        prefix = layer.replace(".", "/")
        kernel, bias = getattr(self, f"{prefix}/weight"), getattr(self, f"{prefix}/bias")
        groups = x.shape[1] // kernel.shape[1]
        return functional.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2, groups=groups)

    def _apply_squeeze_excitation(self, x: Tensor, block: str) -> Tensor:
        """Return `x` unchanged if `block` has no squeeze-and-excitation layers."""
        if f"{block}.se.conv_reduce.weight" not in self._names:
            return x
        squeezed = self._apply_conv(x.mean((2, 3), keepdim=True), f"{block}.se.conv_reduce").relu_()
        return x.mul_(functional.hardsigmoid(self._apply_conv(squeezed, f"{block}.se.conv_expand")))
