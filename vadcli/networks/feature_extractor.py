"""Embed each 16x16 region of a color image with a pretrained backbone."""

from collections.abc import Mapping

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.arrays import Array
from vadcli.networks.backbone import Backbone

_FEATURE_COUNT = 48


class FeatureExtractor(nn.Module):
    projection: Tensor
    """(backbone channels, features)"""

    def __init__(
        self, weights: Mapping[str, Tensor], projection: Tensor, center_weight: float
    ) -> None:
        """An embedding is the mean of a 3x3 neighborhood, plus `center_weight` of its center."""
        super().__init__()
        self.backbone, self._center_weight = Backbone(weights), center_weight
        self.register_buffer("projection", projection)

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 (n, height, width, 3) RGB images to (n, rows, columns, features)."""
        features = torch.cat(_compute_stages(self.backbone, images), 1)
        projected = (features.permute(0, 2, 3, 1) @ self.projection).permute(0, 3, 1, 2)
        means = functional.avg_pool2d(projected, 3, 1, 1, count_include_pad=False)
        return means.lerp(projected, self._center_weight).permute(0, 2, 3, 1)


@torch.no_grad()
def fit_projection(weights: Mapping[str, Tensor]) -> Tensor:
    """Return the principal axes of a backbone's features, with equal variance for each stage.

    They are computed on synthetic images, so they are known before any video is read, and
    are as valid by day as by night.
    """
    stages = _compute_stages(Backbone(weights), torch.from_numpy(_draw_dead_leaves()))
    scales = torch.cat([x.var((0, 2, 3)).sum().rsqrt().expand(x.shape[1]) for x in stages])
    means = functional.avg_pool2d(torch.cat(stages, 1), 3, 1, 1, count_include_pad=False)
    covariance = (means.permute(0, 2, 3, 1) * scales).flatten(0, 2).T.cov()
    axes: Tensor = torch.linalg.eigh(covariance).eigenvectors
    return scales[:, None] * axes[:, -_FEATURE_COUNT:]


def _compute_stages(backbone: Backbone, images: Tensor) -> list[Tensor]:
    first, *others = backbone(images.float())
    return [functional.avg_pool2d(first, 3, 2, 1, count_include_pad=False), *others]


def _draw_dead_leaves(count: int = 16, side_length: int = 192) -> Array:
    """Draw overlapping ellipses with power-law sizes, which have natural image statistics."""
    random = np.random.default_rng(0)
    images = np.zeros((count, side_length, side_length, 3), np.uint8)
    for image in images:
        saturation = random.uniform(0, 0.6)
        for _ in range(1500):
            radius = min(2 / np.sqrt(random.uniform(1e-3, 1)), 64)
            color = (1 - saturation) * random.uniform(0, 255) + saturation * random.uniform(
                0, 255, 3
            )
            center, axes = random.uniform(0, side_length, 2), radius * random.uniform(1, 5, 2)
            box = center.tolist(), axes.tolist(), random.uniform(0, 180)
            cv2.ellipse(image, box, color.tolist(), -1)
        image[:] = cv2.GaussianBlur(image, (0, 0), 0.8)
    return images
