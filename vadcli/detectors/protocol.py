"""The interface of a detector: what it learns from, and what it returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vadcli.arrays import Array
from vadcli.preprocessing.backgrounds import BackgroundModel
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.sampling import CameraProfile
from vadcli.preprocessing.state import State

if TYPE_CHECKING:
    from vadcli.networks.patch_dataset import Block

_BASELINE_SCORE, _STEEPNESS_RANGE = 0.25, (2.0, 12.0)


class ThresholdGroup(NamedTuple):
    """Anomaly types that share a raw score and a threshold. Raw scores are at least 0."""

    anomaly_types: tuple[str, ...]
    budget_weight: float
    """The group's weight when `--events-per-day` is divided among the groups."""
    margin: float
    """The fraction by which the threshold is raised when there is little training video."""
    steepness: float | None = 1.0
    """Below the threshold, the score is this power of the ratio of raw score to threshold. None
    selects the power at which the median of normal video scores `_BASELINE_SCORE`."""


class DetectorOutput(NamedTuple):
    """A detector's result for n samples. Maps are per patch unless noted."""

    raw_scores: Array
    """float32 (n, groups, rows, columns)"""
    type_indices: Array | None = None
    """uint8, like `raw_scores`: indices into each group's `anomaly_types`. By default 0."""
    foreground_mask: Array | None = None
    """Per cell: where the objects are."""
    persistent_scores: Array | None = None
    """Normalized scores of objects that have been in view for minutes."""
    reference_indices: Array | None = None
    """The index of the most similar normal image, or -1."""
    invalid_mask: Array | None = None
    """Where the other detectors' scores are not valid."""
    is_view_lost: Array | None = None
    """(n,): whether image positions do not correspond to the learned view."""


class InferenceContext(NamedTuple):
    backgrounds: BackgroundModel
    start_time: float | None = None
    """The Unix time of second 0, if it is known."""
    fold: int | None = None
    """In training, the cross-validation fold of the batch, which the detectors must not use."""
    chunk_index: int = 0


class Interval(NamedTuple):
    """A time range of one chunk of the training video."""

    chunk_index: int
    start_s: float
    end_s: float

    def overlaps(self, other: "Interval") -> bool:
        return (
            self.chunk_index == other.chunk_index
            and self.start_s <= other.end_s
            and other.start_s <= self.end_s
        )


@dataclass
class TrainingSubset:
    """What the single pass over the training video has retained."""

    blocks: list["Block"]
    read_batches: Callable[[], Iterator[tuple[FrameBatch, InferenceContext]]]
    total_duration_s: float
    """The duration of all video that the model has learned, including this."""
    unlabeled_blocks: list["Block"] = field(default_factory=list)
    outliers: list[Interval] = field(default_factory=list)
    """Intervals that show another scene. No detector learns from them."""
    speed_outliers: list[Interval] = field(default_factory=list)
    """Intervals that the motion detector has excluded. The other detectors learn them."""

    def read_normal_batches(self) -> Iterator[tuple[FrameBatch, InferenceContext]]:
        for batch, context in self.read_batches():
            interval = Interval(context.chunk_index, batch.times[0], batch.times[-1])
            if not any(map(interval.overlaps, self.outliers)):
                yield batch, context


class FeedbackSample(NamedTuple):
    batch: FrameBatch
    context: InferenceContext
    patch_mask: Array
    """(n, rows, columns): the patches that a verdict is about."""


class Detector(ABC):
    groups: dict[str, ThresholdGroup]
    delay_s = 0.0
    """A row of `score` describes the moment this long before its sample."""
    requires_learned_view = True

    def __init__(self, camera: CameraProfile, arrays: Mapping[str, Array], settings: Any = None):
        self.camera, self.settings, self._arrays = camera, settings, dict(arrays)
        self.thresholds: dict[str, float] = {}
        """The raw threshold of each group. `fit` sets the lowest that is sensible."""
        self.baselines: dict[str, float] = {}
        """The median raw score of each group in held-out normal video."""
        self.device = "cpu"

    @property
    def anomaly_types(self) -> tuple[str, ...]:
        types = (name for group in self.groups.values() for name in group.anomaly_types)
        return tuple(dict.fromkeys(types))

    def normalize(self, group_name: str, raw_scores: Array) -> Array:
        """Return scores on the common scale: 0 is normal and 1 is the threshold."""
        threshold, steepness = self.thresholds[group_name], self.groups[group_name].steepness
        if steepness is None:
            baseline_ratio = np.clip(self.baselines.get(group_name, 0) / threshold, 0.01, 0.99)
            steepness = float(np.clip(math.log(_BASELINE_SCORE, baseline_ratio), *_STEEPNESS_RANGE))
        ratios = raw_scores / np.float32(threshold)
        excess = np.log(np.maximum(ratios, 1)) * math.sqrt(steepness)
        scores: Array = np.minimum(ratios, 1) ** steepness + excess
        return scores

    def get_arrays(self) -> dict[str, Array]:
        """Return everything that the detector has learned."""
        return self._arrays

    def to(self, device: str) -> None:
        self.device = device

    def observe(self, batch: FrameBatch, context: InferenceContext) -> None:  # noqa: B027
        """Receive each batch of all the training video, before `fit`."""

    @abstractmethod
    def fit(self, subset: TrainingSubset) -> None:
        """Learn the video, in addition to what the detector already knows."""

    def finalize(self, outliers: Sequence[Interval]) -> None:  # noqa: B027
        """Merge the folds after calibration, without the `outliers`."""

    @abstractmethod
    def score(self, batch: FrameBatch, state: State, context: InferenceContext) -> DetectorOutput:
        """Score a batch and update `state`. A row depends only on its own and earlier samples."""

    def get_warnings(self, state: State) -> list[str]:
        return []

    @abstractmethod
    def learn_false_alarms(self, samples: Sequence[FeedbackSample]) -> None: ...

    def preserve_true_events(self, samples: Sequence[FeedbackSample]) -> None:  # noqa: B027
        """Undo what `learn_false_alarms` has done to the scores of these events."""
