"""Score the motion in each patch with a one-class network: by default, D(R(x))."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from vadcli.arrays import Array, find_true_ranges
from vadcli.detectors.exemplars import FalseAlarmExemplars
from vadcli.detectors.filters import compute_spatial_support, filter_moving_peaks
from vadcli.detectors.protocol import (
    Detector,
    DetectorOutput,
    FeedbackSample,
    InferenceContext,
    Interval,
    ThresholdGroup,
    TrainingSubset,
)
from vadcli.methods import METHODS
from vadcli.networks.runtime import GRAPH_PREFIX, NetworkRunner
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.grid import PATCH, STRIDE
from vadcli.preprocessing.sampling import CameraProfile
from vadcli.preprocessing.state import State, gather_history

if TYPE_CHECKING:
    from vadcli.networks.patch_dataset import PatchDataset
    from vadcli.networks.protocol import Method

_CPU_BATCH_PIXELS = 700_000
_MEDIAN_STEPS = 5
"""A cut or a glitch affects two windows, which the median of five removes."""
_MEDIAN_RADIUS = 4
"""The number of patches that an object may move within the median's span."""
_FEEDBACK_SCORE = 0.5
"""Patches of a false alarm above this score become exemplars, and their matches fall to it."""
_UPDATE_SCORE = 0.75
"""An update trains the network to score new normal video under this."""
_MIN_OUTLIER_S, _RECURRENCE_COUNT = 2.0, 3
"""Training excludes extreme speed that lasts this long, unless it occurs this many times."""
_NEAR_HEIGHT_FRACTION = 0.5
"""An object that fills this much of the image's height is close to the lens, where all is fast."""


@dataclass(frozen=True)
class MotionSettings:
    method: str
    options: dict[str, Any] = field(default_factory=dict)


class MotionDetector(Detector):
    """The raw score is the network's, less `baseline_score`, its median on normal patches."""

    settings: MotionSettings
    requires_learned_view = False

    def __init__(
        self, camera: CameraProfile, arrays: Mapping[str, Array], settings: MotionSettings
    ) -> None:
        super().__init__(camera, {}, settings)
        entry, weights = METHODS[settings.method], dict(arrays)
        self._method_settings = entry.settings_class(**settings.options)
        self.groups = {"motion": ThresholdGroup(entry.video_reasons, 0.1, margin=0.25)}
        self.delay_s = (1 + _MEDIAN_STEPS // 2) * camera.step_s
        self.exemplars = FalseAlarmExemplars(weights.pop("exemplars", None))
        self.reconstructions: tuple[Array, Array] | None = None
        """After training, sample patches and their reconstructions, if the method shows them."""
        self._baseline_score = float(weights.pop("baseline_score")) if weights else 0.0
        self._graphs = {k: weights.pop(k) for k in arrays if k.startswith(GRAPH_PREFIX)}
        self._weights = weights
        self.to(self.device)

    def build_network(self) -> "Method":
        """Return a new torch module with the learned weights, or random ones before `fit`."""
        import torch

        from vadcli.networks.protocol import InputSpec

        # Initial weights that are overwritten must not advance the seeded generator.
        with torch.random.fork_rng([], enabled=bool(self._weights)):
            network = METHODS[self.settings.method].build_network(
                self._method_settings, InputSpec()
            )
        if self._weights:
            network.load_state_dict({k: torch.from_numpy(v) for k, v in self._weights.items()})
        return network.eval()

    def get_arrays(self) -> dict[str, Array]:
        arrays = {
            "exemplars": self.exemplars.rows,
            "baseline_score": np.array(self._baseline_score),
        }
        return self._weights | self._export_graphs() | arrays

    def to(self, device: str) -> None:
        super().to(device)
        if self._weights:
            self._scorer = self._create_runner("WindowScorer")
            self._embedder = self._create_runner("PatchEmbedder")

    def fit(self, subset: TrainingSubset) -> None:
        network = self.build_network().to(self.device)
        self._fit_network(network, subset)
        self._weights = {name: v.cpu().numpy() for name, v in network.state_dict().items()}
        self.to(self.device)

    def _fit_network(self, network: "Method", subset: TrainingSubset) -> None:
        import torch

        from vadcli.networks.patch_dataset import PatchDataset
        from vadcli.networks.protocol import TrainingData

        step_s = self.camera.step_s
        dataset = PatchDataset(subset.blocks, step_s, self.device)
        if self._weights:
            self._exclude_outliers(network, dataset, subset)
            if dataset.has_motion:
                max_score = self._baseline_score + _UPDATE_SCORE * self.thresholds["motion"]
                network.update(TrainingData(dataset), max_score)
            return
        unlabeled = subset.unlabeled_blocks
        data = TrainingData(
            dataset, PatchDataset(unlabeled, step_s, self.device) if unlabeled else None
        )
        network.train().fit(data)
        if network.requires_refinement:
            self._exclude_outliers(network, dataset, subset)
            network.train().refine(data)
        with torch.inference_mode():
            baseline = float(network.eval().score(dataset.sample(2048)).amax(1).median())
        self._baseline_score = baseline
        self.thresholds = {"motion": max(network.min_threshold - baseline, 1e-3)}
        self.reconstructions = network.sample_reconstructions(dataset)

    def score(self, batch: FrameBatch, state: State, context: InferenceContext) -> DetectorOutput:
        type_scores = self._score_windows(batch)
        scores, limit = type_scores.max(1), _FEEDBACK_SCORE * self.thresholds["motion"]
        if self.exemplars and (mask := scores > limit).any():
            mask[mask] = self.exemplars.match(self._embed_patches(batch, mask))
            scores[mask] = limit
        scores = np.minimum(scores, compute_spatial_support(scores))
        # The preference for the second type is signed, so that it can be summed over time.
        preferences = type_scores[:, -1] - type_scores[:, 0]

        filtered, type_indices = np.zeros_like(scores), np.zeros(scores.shape, np.uint8)
        foreground_mask = np.zeros_like(batch.moving_mask)
        if len(rows := np.flatnonzero(np.isfinite(batch.steps_s).all(1))):
            times, lags_s = batch.times[rows], np.arange(_MEDIAN_STEPS) * self.camera.step_s
            history = gather_history(state, "scores", times, scores[rows], lags_s)
            votes = gather_history(state, "preferences", times, preferences[rows], lags_s)
            foreground_mask[rows] = gather_history(
                state, "moving", times, batch.moving_mask[rows], [lags_s.mean()]
            )[0]
            if history.any():
                filtered[rows] = filter_moving_peaks(history, _MEDIAN_RADIUS)
                type_indices[rows] = (votes * history).sum(0) > 0
        return DetectorOutput(filtered[:, None], type_indices[:, None], foreground_mask)

    def learn_false_alarms(self, samples: Sequence[FeedbackSample]) -> None:
        for patches in self._embed_anomalous_patches(samples):
            self.exemplars.add(patches)

    def preserve_true_events(self, samples: Sequence[FeedbackSample]) -> None:
        for patches in self._embed_anomalous_patches(samples):
            self.exemplars.exclude(patches)

    def _embed_anomalous_patches(self, samples: Sequence[FeedbackSample]) -> Iterator[Array]:
        for batch, _, patch_mask in samples:
            scores = self._score_windows(batch).max(1)
            if (mask := patch_mask & (scores > _FEEDBACK_SCORE * self.thresholds["motion"])).any():
                yield self._embed_patches(batch, mask)

    def _score_windows(self, batch: FrameBatch) -> Array:
        """Return (n, types, rows, columns) raw scores, which are 0 outside active patches."""
        mask = batch.active_mask
        scores = np.zeros((len(batch), len(self.anomaly_types), *mask.shape[1:]), np.float32)
        if len(batch.windows):
            rows = mask.any((1, 2))
            outputs = self._run_network(
                self._scorer, batch.windows, batch.steps_s[rows], mask[rows]
            )
            scores[rows] = np.maximum(outputs - self._baseline_score, 0) * mask[rows, None]
        return scores

    def _run_network(
        self, scorer: NetworkRunner, windows: Array, steps_s: Array, mask: Array
    ) -> Array:
        """Return the network's (n, types, rows, columns) scores, which are 0 outside `mask`."""
        scores = np.zeros((*mask.shape, len(self.anomaly_types)), np.float32)
        row_fractions, column_fractions = (np.linspace(0, 1, n, dtype="f4") for n in mask.shape[1:])
        steps = (np.minimum(steps_s, self.camera.max_step_s) / self.camera.step_s).astype("f4")
        # A CPU is fastest on batches that fit its cache, and gains from skipping static regions.
        cpu_batch_size = min(max(_CPU_BATCH_PIXELS // windows[0, 0].size, 4), 24)
        batch_size = cpu_batch_size if self.device == "cpu" else len(mask)
        for start in range(0, len(mask), batch_size):
            batch = slice(start, start + batch_size)
            if bounds := _find_active_bounds(mask[batch]):
                rows, columns = bounds
                pixels = (slice(x.start * STRIDE, (x.stop - 1) * STRIDE + PATCH) for x in bounds)
                scores[batch, rows, columns] = scorer(
                    windows[batch, :, *pixels],
                    mask[batch, rows, columns],
                    row_fractions[rows],
                    column_fractions[columns],
                    steps[batch],
                )
        return np.moveaxis(scores, -1, 1)

    def _embed_patches(self, batch: FrameBatch, mask: Array) -> Array:
        """Return the position and D's features of each active patch in `mask`."""
        views = np.lib.stride_tricks.sliding_window_view(batch.windows, (PATCH, PATCH), (2, 3))
        patches = np.moveaxis(views[:, :, ::STRIDE, ::STRIDE], 1, 3)
        features = self._embedder(patches[mask[batch.active_mask.any((1, 2))]])
        positions = np.argwhere(mask)[:, 1:] / mask.shape[1:]
        return np.column_stack([positions, features]).astype(np.float32)

    def _create_runner(self, class_name: str) -> NetworkRunner:
        """`class_name` names a module in `networks.protocol` that wraps a method."""
        return NetworkRunner(
            lambda: resolve_name(f"vadcli.networks.protocol:{class_name}")(self.build_network()),
            f"{class_name}{self._method_settings}",
            self._weights,
            self._graphs,
            self.device,
        )

    def _export_graphs(self) -> dict[str, Array]:
        if not self.build_network().supports_export:
            return {}
        patches, fractions = np.zeros((2, 3, PATCH, PATCH), np.uint8), np.zeros(2, np.float32)
        return self._embedder.export_graph((patches, [0])) | self._scorer.export_graph(
            (np.zeros((2, 3, PATCH + STRIDE, PATCH + STRIDE), np.uint8), [0, 2, 3]),
            (np.ones((2, 2, 2), bool), [0, 1, 2]),
            (fractions, [0]),
            (fractions, [0]),
            (np.ones((2, 2), np.float32), [0]),
        )

    def _exclude_outliers(
        self, network: "Method", dataset: "PatchDataset", subset: TrainingSubset
    ) -> None:
        """Only speed is evidence of an anomaly in normal video: an odd shape may just be rare."""
        from vadcli.networks.protocol import WindowScorer

        scorer = NetworkRunner(lambda: WindowScorer(network.eval()), "", {}, {}, self.device)
        speeds: dict[int, list[Array]] = {}
        for chunk_index, times, windows, steps_s, mask in dataset.iterate_windows():
            scores = self._run_network(scorer, windows, steps_s, mask)[:, 0]
            floor = scores[mask].min()
            is_distant = mask.mean(1, keepdims=True) < _NEAR_HEIGHT_FRACTION
            peaks = (
                compute_spatial_support((scores - floor) * mask * is_distant).max((1, 2)) + floor
            )
            speeds.setdefault(chunk_index, []).append(np.stack([times, peaks]))
        series = {index: np.hstack(parts) for index, parts in speeds.items()}
        for outlier in find_outliers(series, network.outlier_threshold, self.camera.step_s):
            dataset.exclude_interval(*outlier)
            subset.speed_outliers.append(outlier)


def find_outliers(series: Mapping[int, Array], min_score: float, step_s: float) -> list[Interval]:
    """Return where the (times, scores) of each chunk stay far above the rest and `min_score`."""
    if not series:
        return []
    median, quartile = np.quantile(np.hstack(list(series.values()))[1], [0.5, 0.75])
    limit = max(median + 4 * (quartile - median), min_score)
    outliers = []
    for chunk_index, (times, scores) in series.items():
        raised_times, extreme_times = times[scores > (limit + quartile) / 2], times[scores > limit]
        for first, last in find_true_ranges(np.diff(raised_times) < _MIN_OUTLIER_S):
            start_s, end_s = float(raised_times[first]), float(raised_times[last + 1])
            extreme_count = np.count_nonzero((start_s <= extreme_times) & (extreme_times <= end_s))
            if extreme_count * step_s >= _MIN_OUTLIER_S:
                outliers.append(Interval(chunk_index, max(start_s - 1, 0), end_s + 1))
    return outliers if len(outliers) < _RECURRENCE_COUNT else []


def _find_active_bounds(active_mask: Array) -> list[slice]:
    """Return the row and column slices that contain all active patches, or [] without any."""
    patch_coordinates = np.argwhere(active_mask.any(0))
    if not len(patch_coordinates):
        return []
    (top, left), (bottom, right) = patch_coordinates.min(0), patch_coordinates.max(0)
    # Kernels are compiled and cached per input size, so the width is rounded up to 6 patches.
    right = min(right + 1 + -(right + 1 - left) % 6, active_mask.shape[-1])
    return [slice(top, bottom + 1), slice(max(0, left - (left - right) % 6), right)]
