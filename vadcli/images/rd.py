"""The default method for images: D predicts, from R's output, which transform was applied.

Normal images are rotated, flipped and shifted, and some are corrupted with a pasted patch or a
blur. The score is the Mahalanobis distance of D's features from those of normal images, because
D's predictions alone fail on symmetric objects, whose rotation is ambiguous. Photographs vary too
much for that distance, so a pretrained backbone's nearest-neighbor distance is added.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.images.embedding_index import BACKBONE_SIDE_LENGTH, EmbeddingIndex
from vadcli.methods import NO_BACKBONE, RdSettings
from vadcli.networks.devices import enable_mixed_precision, to_memory_format
from vadcli.networks.layers import build_conv_stack, compute_downsampled_size
from vadcli.networks.optimization import create_adam, iterate_lr_schedule, step_optimizer
from vadcli.networks.protocol import InputSpec, Method, TrainingData
from vadcli.networks.samples import ImageDataset, Samples
from vadcli.networks.thread_limits import limit_to_one_thread
from vadcli.networks.transforms import normalize_pixels

_TASK_CLASS_COUNTS = (4, 2, 3, 3, 2)
"""Classes of D's tasks: rotation, flip, horizontal shift, vertical shift and corruption."""
_SCORING_TRANSFORMS = (
    (0, 0, 1, 1),
    (1, 0, 0, 2),
    (2, 0, 2, 0),
    (3, 0, 1, 1),
    (0, 1, 2, 2),
    (1, 1, 1, 1),
    (2, 1, 1, 1),
    (3, 1, 0, 0),
)
"""The arguments of `_apply_transform` under which each image is scored."""
_GROUP_COUNT, _FEATURE_COUNT = 8, 128
_MAX_SIDE_LENGTH = 64
"""The maximum input size of R and D. Only the backbone receives larger images."""
_BACKBONE_SCORE_WEIGHT = 4
"""The weight of the backbone's log distance, relative to D's."""


class ImageRd(Method):
    feature_means: Tensor
    """The mean of D's features of normal images, as (transforms, 1, features)."""
    whitening_matrices: Tensor
    """The inverse Cholesky factors of their covariances, as (transforms, features, features)."""

    def __init__(self, settings: RdSettings, input_spec: InputSpec) -> None:
        super().__init__(settings, input_spec)
        self.settings = settings
        channel_count = input_spec.channel_count
        self.reconstructor = nn.Sequential(
            nn.Conv2d(channel_count, 32, 4, 4),
            nn.ReLU(),
            nn.Conv2d(32, 12 * channel_count, 1),
            nn.Conv2d(12 * channel_count, 48, 1),
            nn.ReLU(),
            nn.Conv2d(48, 16 * channel_count, 1),
            nn.PixelShuffle(4),
        )
        side_length = min(input_spec.side_length, _MAX_SIDE_LENGTH)
        widths = (24, 48, 64, 64)[: 3 + (side_length > 32)]
        self.discriminator = nn.Sequential(
            build_conv_stack(widths, channel_count),
            nn.Flatten(),
            nn.Linear(64 * compute_downsampled_size(side_length, len(widths)) ** 2, _FEATURE_COUNT),
        )
        self.classifier = nn.Sequential(
            nn.ReLU(), nn.Linear(_FEATURE_COUNT, sum(_TASK_CLASS_COUNTS))
        )
        transform_count = len(_SCORING_TRANSFORMS)
        self.register_buffer("feature_means", torch.zeros(transform_count, 1, _FEATURE_COUNT))
        self.register_buffer(
            "whitening_matrices", torch.zeros(transform_count, _FEATURE_COUNT, _FEATURE_COUNT)
        )
        uses_backbone = input_spec.side_length == BACKBONE_SIDE_LENGTH
        self.embedding_index = EmbeddingIndex() if uses_backbone else None

    @staticmethod
    def select_side_length(settings: RdSettings, native_side_length: int) -> int:
        side_length = Method.select_side_length(settings, native_side_length)
        uses_backbone = side_length == _MAX_SIDE_LENGTH and settings.backbone != NO_BACKBONE
        return BACKBONE_SIDE_LENGTH if uses_backbone else side_length

    def fit(self, data: TrainingData) -> None:
        assert isinstance(data.normal, ImageDataset)
        # Threads gain little on such small steps, and on a busy machine they block each other.
        with limit_to_one_thread():
            if self.embedding_index:
                self.embedding_index.fit(self.settings.backbone, data.normal.pixels)
            dataset = ImageDataset(_downsample_images(data.normal.pixels), data.normal.classes)
            self._train_networks(dataset)
            self._fit_feature_distribution(dataset)

    def score(self, samples: Samples) -> Tensor:
        images = normalize_pixels(_downsample_images(samples.pixels))
        scores = self._compute_distances(images).add(1e-6).log()
        if self.embedding_index:
            scores += _BACKBONE_SCORE_WEIGHT * self.embedding_index(samples.pixels).add(0.01).log()
        return scores[:, None]

    def _train_networks(self, dataset: ImageDataset) -> None:
        """Train on batches of `_GROUP_COUNT` groups, each with its own transform."""
        optimizer = create_adam(self.parameters(), 4e-3)
        group_size = 12 if self.input_spec.side_length <= 32 else 8
        for _ in iterate_lr_schedule(optimizer, -(-self.settings.steps // 6)):
            clean = normalize_pixels(dataset.sample(_GROUP_COUNT * group_size).pixels)
            index_in_group = torch.arange(len(clean), device=clean.device) % group_size
            is_corrupted = index_in_group >= 3 * group_size // 4
            images = torch.where(is_corrupted.view(-1, 1, 1, 1), _corrupt_region(clean), clean)
            transforms = [
                (index % 4, index // 4, *torch.randint(3, (2,)).tolist())
                for index in range(_GROUP_COUNT)
            ]
            groups = zip(images.chunk(_GROUP_COUNT), transforms, strict=True)
            images = torch.cat([_apply_transform(group, *transform) for group, transform in groups])
            # Only CUDA completes a non-blocking read before the temporary tensor is freed.
            labels = torch.tensor(transforms).to(clean.device, non_blocking=clean.is_cuda)
            labels = torch.column_stack([labels.repeat_interleave(group_size, 0), is_corrupted])
            with enable_mixed_precision(clean.device):
                reconstruction = self.reconstructor(images + 0.1 * torch.randn_like(images))
                errors = (reconstruction - images).square().mean((1, 2, 3)) * ~is_corrupted
                discriminator_input = images if self.settings.score == "dx" else reconstruction
                logits = self.classifier(self._compute_features(discriminator_input))
                loss = _compute_cross_entropy(logits, labels).sum(1).mean() + 2 * errors.mean()
            step_optimizer(optimizer, loss)

    def _compute_distances(self, images: Tensor) -> Tensor:
        if self.settings.score == "error":
            errors: Tensor = (self.reconstructor(images) - images).square().mean((1, 2, 3))
            return errors
        centered = self._compute_transformed_features(images) - self.feature_means
        distances: Tensor = (centered @ self.whitening_matrices).square().mean((0, 2))
        return distances

    def _compute_features(self, images: Tensor) -> Tensor:
        features: Tensor = self.discriminator(to_memory_format(images))
        return features

    def _compute_transformed_features(self, images: Tensor) -> Tensor:
        """Return D's features under each scoring transform, as (transforms, images, features)."""
        inputs = (_apply_transform(images, *transform) for transform in _SCORING_TRANSFORMS)
        if self.settings.score != "dx":
            inputs = (self.reconstructor(x) for x in inputs)
        return torch.stack([self._compute_features(x) for x in inputs])

    @torch.no_grad()
    def _fit_feature_distribution(self, dataset: ImageDataset) -> None:
        self.eval()
        batches = (normalize_pixels(dataset.sample(128).pixels) for _ in range(16))
        features = torch.cat([self._compute_transformed_features(batch) for batch in batches], 1)
        self.feature_means = features.mean(1, keepdim=True)
        centered = features - self.feature_means
        covariance = centered.mT @ centered / features.shape[1]
        # Few images give a rank-deficient covariance, so smaller datasets get a larger ridge.
        ridge = covariance.diagonal(dim1=1, dim2=2).mean() * (0.01 + 10 / len(dataset)) + 1e-6
        covariance = covariance + ridge * torch.eye(_FEATURE_COUNT, device=covariance.device)
        cholesky_factors = torch.linalg.cholesky_ex(covariance).L
        self.whitening_matrices = torch.linalg.inv_ex(cholesky_factors).inverse.mT


def _downsample_images(pixels: Tensor) -> Tensor:
    """Halve images that are larger than `_MAX_SIDE_LENGTH`."""
    if pixels.shape[-1] <= _MAX_SIDE_LENGTH:
        return pixels
    # In batches, because a whole uint8 dataset takes four times the memory as float32.
    batches = (
        functional.avg_pool2d(batch.float(), 2).round() for batch in torch.split(pixels, 256)
    )
    return torch.cat([batch.to(pixels.dtype) for batch in batches])


def _compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return D's cross-entropy as (images, tasks)."""
    pairs = zip(torch.split(logits, list(_TASK_CLASS_COUNTS), 1), labels.unbind(1), strict=True)
    return torch.stack([functional.cross_entropy(*pair, reduction="none") for pair in pairs], 1)


def _apply_transform(
    images: Tensor, quarter_turns: int, flip: int, x_shift_class: int, y_shift_class: int
) -> Tensor:
    """Flip, rotate and roll `images`. Shift classes 0, 1 and 2 roll by -1/8, 0 and 1/8 side."""
    rotated = (images.flip(3) if flip else images).rot90(quarter_turns, (2, 3))
    step = images.shape[-1] // 8
    return rotated.roll(((y_shift_class - 1) * step, (x_shift_class - 1) * step), (2, 3))


def _corrupt_region(images: Tensor) -> Tensor:
    """Fill a random rectangle with another, transposed image or a solid color, or blur it all."""
    count, side_length, device = len(images), images.shape[-1], images.device
    coordinates = torch.linspace(0, 1, side_length, device=device)
    centers = 0.2 + 0.6 * torch.rand(2, count, 1, device=device)
    row_mask, column_mask = (coordinates - centers).abs() < 0.07 + 0.25 * torch.rand_like(centers)
    region_mask = (row_mask[:, :, None] & column_mask[:, None])[:, None]
    selector = torch.rand(count, 1, 1, 1, device=device)
    solid_color = torch.rand(count, images.shape[1], 1, 1, device=device) * 4 - 2
    blurred = functional.interpolate(
        functional.avg_pool2d(images, 4), (side_length, side_length), mode="bilinear"
    )
    fill = torch.where(selector < 0.6, images.roll(1, 0).transpose(2, 3), solid_color)
    return torch.where(selector < 0.8, torch.where(region_mask, fill, images), blurred)
