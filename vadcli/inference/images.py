"""Score still images."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vadcli.arrays import Array
from vadcli.errors import VadError
from vadcli.models.model import ImageModel
from vadcli.networks.devices import to_device
from vadcli.networks.protocol import InputSpec
from vadcli.networks.samples import Samples
from vadcli.video.prefetch import prefetch
from vadcli.video.stills import read_stills

MAX_BATCH_SIZE = 256


class ScoredImage(NamedTuple):
    path: Path
    score: float
    class_name: str | None


def score_images(
    model: ImageModel, paths: Sequence[Path], errors: list[VadError]
) -> Iterator[ScoredImage]:
    """Yield the calibrated score of each image. Unreadable files are appended to `errors`."""
    side_length = model.network.input_spec.side_length
    batch_size = MAX_BATCH_SIZE // (1 + side_length // 32)
    with prefetch(read_stills(paths, side_length, errors), MAX_BATCH_SIZE) as images:
        while batch := dict(islice(images, batch_size)):
            raw_scores, class_names = score_image_batch(model, np.stack(list(batch.values())))
            scores = model.calibration(raw_scores).tolist()
            for path, score, class_name in zip(batch, scores, class_names, strict=True):
                yield ScoredImage(path, round(score, 4), class_name)


@torch.inference_mode()
def score_image_batch(model: ImageModel, pixels: Array) -> tuple[Array, Sequence[str | None]]:
    """Return the raw scores and predicted class names of uint8 (images, RGB, height, width)."""
    network = model.network
    pixels = convert_channels(pixels, network.input_spec)
    images = to_device(torch.from_numpy(pixels), network.device).float()
    scores, class_indices = network.score_and_classify(
        Samples(images, images.new_zeros(len(images)))
    )
    raw_scores = scores.amax(1).float().cpu().numpy()
    if class_indices is None:
        return raw_scores, [None] * len(images)
    return raw_scores, [model.classes[index] for index in class_indices.tolist()]


def convert_channels(pixels: Array, input_spec: InputSpec) -> Array:
    """Average the RGB channels of `pixels` if the network takes grayscale input."""
    if input_spec.channel_count == 3:
        return pixels
    return np.asarray(pixels.sum(1, np.uint16, keepdims=True) // 3, np.uint8)
