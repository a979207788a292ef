"""Learn the memory bank, the position scales and the reference images of an appearance model."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vadcli.arrays import Array
from vadcli.detectors.appearance_model import (
    BACKBONE_PREFIX,
    AppearanceModel,
    compute_confidence,
    compute_position_scales,
)
from vadcli.detectors.bank_builder import (
    MAX_SAMPLED_POSITIONS,
    MemoryBankBuilder,
    SampledImage,
    decode_jpeg,
    perturb_image,
)
from vadcli.errors import VadError
from vadcli.networks.backbone import load_backbone_weights
from vadcli.networks.devices import to_device
from vadcli.networks.feature_extractor import fit_projection
from vadcli.networks.memory_bank import (
    UNKNOWN,
    MemoryBank,
    concatenate_banks,
    create_bank,
    select_coreset,
    select_shared_indices,
)
from vadcli.networks.nearest_neighbors import NearestNeighborSearch

_MAX_BANK_BYTES = 16_000_000
_BANK_SIZE_RANGE = (256, 800)
"""Embeddings per position: one for every few seconds of video, within this range."""
_REFERENCE_IMAGE_COUNT = 48
_AUGMENTED_COUNT = 128
"""With minutes of video, this many perturbed copies are learned too, half of them grayscale."""


def create_initial_arrays(backbone: str) -> dict[str, Array]:
    weights = load_backbone_weights(backbone)
    arrays = {BACKBONE_PREFIX + name: values.numpy() for name, values in weights.items()}
    return arrays | {"projection": fit_projection(weights).numpy()}


class AppearanceTrainer:
    """Extends a copy of a model's `arrays`: by `fit` and `finalize`, or by `add_embeddings`."""

    def __init__(self, model: AppearanceModel) -> None:
        self._model, self._device, self.arrays = model, model.device, dict(model.arrays)
        self.builder = MemoryBankBuilder(self._get_capacity(math.inf) // 4, self._device)
        self._searches: dict[int, NearestNeighborSearch] = {}

    def compute_distances(self, embeddings: Array, fold: int) -> Array:
        """After `fit`, return scaled distances from the embeddings outside `fold`."""
        distances: Array = self._search(embeddings, fold) / self.arrays["position_scales"]
        return distances

    def fit(self, total_duration_s: float) -> float:
        """Add the builder's embeddings. Return the distance that noise alone can cause."""
        builder, random = self.builder, np.random.default_rng(0)
        builder.flush()
        if len(builder.banks) < 2 and "embeddings" not in self.arrays:
            raise VadError("the video is far shorter than its files state; remove the damaged ones")
        confidence = compute_confidence(total_duration_s)
        self.arrays["confidence"] = np.array(confidence)
        count = max(8, round(_AUGMENTED_COUNT * (1 - confidence)))
        originals = builder.sample[:: -(-len(builder.sample) // count)]
        augmented = self._model.embed(
            np.array(
                [
                    perturb_image(decode_jpeg(image.jpeg), random, is_gray=index % 2 == 1)
                    for index, image in enumerate(originals)
                ]
            )
        )
        noise = augmented[::2].astype(np.float32) - [image.embedding for image in originals[::2]]
        labels = torch.tensor([image[1:3] for image in originals], dtype=torch.int32)
        banks = [
            *([self._load_bank()] if "embeddings" in self.arrays else []),
            *builder.banks.values(),
            create_bank(self._to_tensor(augmented), *labels.to(self._device).T),
        ]
        self._fold_bank = concatenate_banks(banks)
        self._shared_indices = select_shared_indices(self._fold_bank.embeddings)
        self._fit_position_scales(builder.sample, len(builder.sources), confidence)
        self._select_reference_images(builder.sample)
        self._sources, self._total_duration_s = np.array(builder.sources), total_duration_s
        del self.builder
        return float(np.median(np.linalg.norm(noise, axis=-1)))

    def finalize(self, outliers: Sequence[tuple[int, float, float]]) -> None:
        (chunk_indices, times), bank = self._sources.T, self._fold_bank
        is_outlier = np.zeros(len(times) + 1, bool)  # the last element stands for UNKNOWN
        for chunk_index, start_s, end_s in outliers:
            is_outlier[:-1] |= (
                (chunk_indices == chunk_index) & (start_s <= times) & (times <= end_s)
            )
        flags = torch.from_numpy(is_outlier).to(self._device)[bank.source_indices]
        capacity = self._get_capacity(self._total_duration_s)
        self._store_bank(bank._replace(is_outlier=bank.is_outlier | flags), capacity)

    def add_embeddings(self, embeddings: Array, mask: Array) -> None:
        """Learn (n, rows, columns, features) `embeddings` at the positions in `mask` only."""
        bank = self._load_bank()
        capacity = max(bank.size, self._get_capacity(0))
        is_new = self._to_tensor(mask[..., None]).bool()
        # Other positions repeat a known embedding, which the coreset selection removes again.
        values = self._to_tensor(embeddings).where(is_new, bank.embeddings[:, 0])
        new = create_bank(values, UNKNOWN, UNKNOWN)
        new = new._replace(is_outlier=bank.is_outlier[:, :1] & ~is_new[..., 0].T)
        self._store_bank(concatenate_banks([bank, select_coreset(new, capacity)]), capacity)

    def _search(self, embeddings: Array, fold: int) -> Array:
        if fold not in self._searches:  # outliers are searched, so that a recurrence is normal
            bank = self._fold_bank
            arguments = bank.embeddings, bank.folds.eq(fold), self._shared_indices
            self._searches = {fold: NearestNeighborSearch(*arguments, self._device)}
        return self._searches[fold].find_distances(embeddings)

    def _fit_position_scales(
        self, sample: Sequence[SampledImage], image_count: int, confidence: float
    ) -> None:
        """Positions that vary more in normal video must differ more, as far as that is known."""
        arrays, random = self.arrays, np.random.default_rng(0)
        new = np.concatenate(
            [
                self._search(np.array([x.embedding for x in sample if x.fold == fold]), fold)
                for fold in sorted({image.fold for image in sample})
            ]
        )
        # The old and the new distances are pooled in proportion to their numbers of images.
        old, old_count = (
            arrays.get("held_out_distances", new[:0]),
            int(arrays.get("image_count", 0)),
        )
        parts = [part for part in ((old, old_count), (new, image_count)) if part[1]]
        max_rate = MAX_SAMPLED_POSITIONS / new[0].size / (old_count + image_count)
        rate = min(max_rate, *(len(values) / count for values, count in parts))
        pooled = np.concatenate([random.permutation(x)[: math.ceil(rate * n)] for x, n in parts])
        arrays["held_out_distances"] = pooled.astype(np.float16)
        arrays["image_count"] = np.array(old_count + image_count)
        arrays["position_scales"] = compute_position_scales(pooled, confidence)

    def _select_reference_images(self, sample: Sequence[SampledImage]) -> None:
        """Keep the most diverse images, to be shown beside events."""
        jpegs, embeddings = [x.jpeg for x in sample], np.array([x.embedding for x in sample])
        if "reference_jpegs" in self.arrays:
            jpegs += self._model.reference_images
            embeddings = np.concatenate([embeddings, self.arrays["reference_embeddings"]])
        points = torch.from_numpy(embeddings).flatten(1)[:, None]
        bank = create_bank(points, 0, torch.arange(len(jpegs), dtype=torch.int32))
        indices = select_coreset(bank, _REFERENCE_IMAGE_COUNT).source_indices[0].tolist()
        self.arrays |= {
            "reference_jpegs": np.frombuffer(b"".join(jpegs[i] for i in indices), np.uint8),
            "reference_ends": np.cumsum([len(jpegs[i]) for i in indices]),
            "reference_embeddings": embeddings[indices],
        }

    def _get_capacity(self, duration_s: float) -> int:
        column_bytes = (
            math.prod(self._model.settings.grid_shape) * 2 * self.arrays["projection"].shape[1]
        )
        size = np.clip(duration_s / 4, *_BANK_SIZE_RANGE)
        return int(min(size, _MAX_BANK_BYTES // column_bytes))

    def _to_tensor(self, maps: Array) -> Tensor:
        """Return (n, positions, features) on the device."""
        return to_device(torch.from_numpy(maps), self._device).flatten(1, 2).float()

    def _load_bank(self) -> MemoryBank:
        embeddings, is_outlier = (
            torch.from_numpy(self.arrays[name]).to(self._device)
            for name in ("embeddings", "is_outlier")
        )
        bank = create_bank(embeddings.transpose(0, 1), UNKNOWN, UNKNOWN)
        return bank._replace(is_outlier=is_outlier)

    def _store_bank(self, bank: MemoryBank, capacity: int) -> None:
        bank = select_coreset(bank, capacity)
        self.arrays |= {
            "embeddings": bank.embeddings.half().cpu().numpy(),
            "is_outlier": bank.is_outlier.cpu().numpy(),
            "shared_indices": select_shared_indices(bank.embeddings).cpu().numpy(),
        }
