"""Convert pixels to network inputs."""

import torch
from torch import Tensor

from vadcli.networks.protocol import InputSpec

_MAX_DIFFERENCE = 32
"""In gray levels. Larger frame differences reflect the contrast of clothing, not motion."""


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Map gray levels in [0, 255] to about [-2, 2]."""
    return (pixels - 128).div_(64)


def compute_clipped_difference(previous: Tensor, current: Tensor) -> Tensor:
    """Return `current - previous`, clipped at `_MAX_DIFFERENCE` and scaled to [-2, 2]."""
    return (current - previous).clamp_(-_MAX_DIFFERENCE, _MAX_DIFFERENCE).mul_(2 / _MAX_DIFFERENCE)


def stack_motion_channels(
    frames: Tensor, previous_difference: Tensor, next_difference: Tensor
) -> Tensor:
    """Stack three (batch, height, width) tensors into the (batch, 4, height, width) input.

    The channels are the normalized frame, the magnitudes of both differences, and their product.
    The last three do not depend on whether an object is darker or lighter than its background.
    """
    product = (previous_difference * next_difference).mul_(0.5)
    channels = normalize_pixels(frames), previous_difference.abs(), next_difference.abs(), product
    return torch.stack(channels, 1)


def build_network_input(pixels: Tensor, input_spec: InputSpec) -> Tensor:
    """Return normalized images, or the motion channels of (batch, 3 frames, height, width)."""
    if input_spec.is_image_model:
        return normalize_pixels(pixels)
    return stack_motion_channels(
        pixels[:, 1], *compute_clipped_difference(pixels[:, :2], pixels[:, 1:]).unbind(1)
    )


def apply_random_shift(images: Tensor) -> Tensor:
    """Roll the whole batch by up to 2 pixels along each axis, to reduce overfitting."""
    return images.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))
