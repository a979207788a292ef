"""Layers that several methods share."""

from collections.abc import Iterable

from torch import nn


def build_conv_stack(widths: Iterable[int], in_channels: int) -> nn.Sequential:
    """Return one 3x3 convolution of stride 2, with batch norm and ReLU, for each of `widths`."""
    layers: list[nn.Module] = []
    for width in widths:
        conv = nn.Conv2d(in_channels, width, 3, 2, 1, bias=False)
        layers += [conv, nn.BatchNorm2d(width), nn.ReLU()]
        in_channels = width
    return nn.Sequential(*layers)


def compute_downsampled_size(side_length: int, layer_count: int) -> int:
    """Return `side_length` after `layer_count` layers of stride 2, rounded up."""
    return -(-side_length >> layer_count)
