"""Train a model on still images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from vadcli.arrays import Array
from vadcli.errors import VadError
from vadcli.images.calibration import Calibration, calibrate_scores
from vadcli.inference.images import MAX_BATCH_SIZE, convert_channels, score_image_batch
from vadcli.methods import METHODS
from vadcli.models.model import ImageModel
from vadcli.networks.protocol import InputSpec, TrainingData
from vadcli.networks.samples import ImageDataset
from vadcli.progress import track_progress
from vadcli.training.config import FitResult, TrainingConfig
from vadcli.video.clips import Clip
from vadcli.video.images import open_image
from vadcli.video.stills import read_stills

_MAX_IMAGE_SET_BYTES = 400_000_000


@dataclass(frozen=True)
class ImageSet:
    pixels: Array
    """uint8 (images, RGB, height, width)."""
    class_indices: Array
    class_names: tuple[str, ...]
    """The names of the subdirectories that contain the images."""


def read_native_side_length(clips: Sequence[Clip]) -> int:
    """Return the longer side of the first readable image in pixels, or 0 without one."""
    for path in (path for clip in clips for path in clip.files):
        try:
            with open_image(path) as image:
                return max(image.size)
        except VadError:
            continue
    return 0


def load_image_set(
    clips: Sequence[Clip], side_length: int, seed: int, errors: list[VadError]
) -> ImageSet:
    """Read the images in random order, up to `_MAX_IMAGE_SET_BYTES`."""
    class_by_path = {
        path: path.relative_to(clip.path).parts[0]
        if path.parent != clip.path != path
        else clip.absolute_path.name
        for clip in clips
        for path in clip.files
    }
    paths = list(class_by_path)
    max_count = _MAX_IMAGE_SET_BYTES // (3 * side_length * side_length)
    indices = np.random.default_rng(seed).permutation(len(paths))[:max_count]
    reader = read_stills([paths[index] for index in indices], side_length, errors)
    images = dict(track_progress(reader, "Reading", "image", len(indices)))
    if len(images) < 10:
        raise VadError(f"{clips[0].path}: {len(images)} readable images; at least 10 are needed")
    class_names, class_indices = np.unique(
        [class_by_path[path] for path in images], return_inverse=True
    )
    return ImageSet(np.stack(list(images.values())), class_indices, tuple(class_names.tolist()))


def train_image_model(
    config: TrainingConfig,
    normal_clips: list[Clip],
    auxiliary_clips: list[list[Clip]],
    errors: list[VadError],
) -> FitResult:
    """Train and calibrate. `auxiliary_clips` holds the unlabeled, then the reference images."""
    entry = METHODS[config.method]
    network_class = entry.get_network_class(is_image_model=True)
    native_side_length = read_native_side_length(normal_clips)
    side_length = network_class.select_side_length(config.settings, native_side_length)
    normal = load_image_set(normal_clips, side_length, config.seed, errors)
    unlabeled, reference = (
        load_image_set(clips, side_length, config.seed, errors) if clips else None
        for clips in auxiliary_clips
    )
    for image_set, option in ((normal, "--normal"), (reference, "--reference")):
        if entry.uses_classes and image_set and len(image_set.class_names) < 2:
            raise VadError(
                f"the method {config.method} needs a subdirectory of {option} for each class"
            )
    is_grayscale = all((image == image[0]).all() for image in normal.pixels)
    class_names = normal.class_names if entry.uses_classes else ()
    input_spec = InputSpec(
        is_image_model=True,
        channel_count=1 if is_grayscale else 3,
        side_length=side_length,
        class_count=len(class_names),
        reference_class_count=len(reference.class_names) if reference else 0,
        architecture_config=network_class.load_architecture_config(config.settings),
    )
    network = entry.build_network(config.settings, input_spec).to(config.device)
    model = ImageModel(
        config.threshold, config.method, config.settings, network, Calibration(0, 1), class_names
    )
    return _fit_model(model, normal, unlabeled, reference)


def _fit_model(
    model: ImageModel, normal: ImageSet, unlabeled: ImageSet | None, reference: ImageSet | None
) -> FitResult:
    """Train the network of `model`, and calibrate it on a held-out tenth of `normal`."""
    network = model.network
    held_out_count = min(max(3, len(normal.pixels) // 10), 2000)

    def create_dataset(image_set: ImageSet, start: int = 0) -> ImageDataset:
        pixels = convert_channels(image_set.pixels[start:], network.input_spec)
        arrays = pixels, image_set.class_indices[start:]
        return ImageDataset(*(torch.from_numpy(values).to(network.device) for values in arrays))

    data = TrainingData(
        normal=create_dataset(normal, held_out_count),
        unlabeled=create_dataset(unlabeled) if unlabeled else None,
        reference=create_dataset(reference) if reference else None,
    )
    network.train().fit(data)
    network.eval()
    batches = np.array_split(normal.pixels[:held_out_count], held_out_count // MAX_BATCH_SIZE + 1)
    raw_scores = np.concatenate([score_image_batch(model, batch)[0] for batch in batches])
    calibration = calibrate_scores(raw_scores)
    return FitResult(
        model=replace(model, calibration=calibration),
        input_size=len(normal.pixels),
        held_out_size=held_out_count,
        anomalous_fraction=float(np.mean(calibration(raw_scores) >= model.threshold)),
        reconstructions=network.sample_reconstructions(data.normal),
    )
