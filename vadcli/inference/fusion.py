"""Combine the detectors' outputs into one `AnomalyMap` per sample, and a score per frame."""

from collections.abc import Mapping

import numpy as np

from vadcli.arrays import Array
from vadcli.detectors.protocol import DetectorOutput
from vadcli.events.anomaly_map import AnomalyMap, ScoredFrame, quantize_scores
from vadcli.inference.pipeline import get_appearance_detector
from vadcli.models.model import VideoModel
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.grid import apply_max_filter
from vadcli.preprocessing.state import TIME_TOLERANCE_S, State, find_nearest

_MAX_INVALID_SCORE = 0.6
"""The highest score in a part of the image that a camera fault makes invalid."""


class ScoreFusion:
    """Buffers outputs until each detector's delay has passed.

    `state` holds a row per buffered sample under `<detector>.<field>` and `sample.<field>`, and a
    row per frame that has no score yet under `frame.<field>`.
    """

    def __init__(self, model: VideoModel, state: State) -> None:
        self._model, self._state = model, state
        self._max_delay_s = max(detector.delay_s for detector in model.detectors.values())

    def add_frames(self, indices: list[int], times: list[float]) -> None:
        self._append("frame", {"indices": np.array(indices, int), "times": np.array(times)})

    def add_outputs(self, batch: FrameBatch, outputs: Mapping[str, DetectorOutput]) -> None:
        self._append(
            "sample", {"frames": batch.frames, "times": batch.times, "offsets": batch.offsets}
        )
        for name, output in outputs.items():
            self._append(name, {k: v for k, v in output._asdict().items() if v is not None})

    def pop_frames(self, is_segment_end: bool = False) -> list[ScoredFrame]:
        """Return the frames whose scores are final: all of them at the end of a segment."""
        state = self._state
        if not len(times := state.get("sample.times", ())):
            return []
        ready_count = emitted_count = len(times)
        if not is_segment_end:
            # The frames after a sample are interpolated toward the next one.
            ready_count = int(times.searchsorted(times[-1] - self._max_delay_s + TIME_TOLERANCE_S))
            if (emitted_count := ready_count - 1) <= 0:
                return []
        maps = self._fuse_outputs(ready_count)
        knots = [state["previous"]] if "previous" in state else []
        knot_times, knot_scores = np.array(knots + [(m.time, m.score) for m in maps]).T
        nearest = find_nearest(times[:ready_count], state["frame.times"])
        frame_count = int(nearest.searchsorted(emitted_count))
        frame_times = state["frame.times"][:frame_count].round(4)
        scores = np.interp(frame_times, knot_times, knot_scores).round(4)
        columns = state["frame.indices"][:frame_count], frame_times, scores
        frames = list(
            map(ScoredFrame, *(x.tolist() for x in columns), (maps[i] for i in nearest.tolist()))
        )

        for key in [key for key in state if "." in key]:
            state[key] = state[key][frame_count if key.startswith("frame.") else emitted_count :]
        state["previous"] = np.array([maps[emitted_count - 1].time, maps[emitted_count - 1].score])
        if is_segment_end:
            state.clear()
        return frames

    def _append(self, prefix: str, columns: Mapping[str, Array]) -> None:
        for name, values in columns.items():
            previous = self._state.get(key := f"{prefix}.{name}")
            self._state[key] = values if previous is None else np.concatenate([previous, values])

    def _fuse_outputs(self, count: int) -> list[AnomalyMap]:
        state, detectors, anomaly_types = (
            self._state,
            self._model.detectors,
            self._model.anomaly_types,
        )
        times, outputs = state["sample.times"], {}
        for name, detector in detectors.items():
            rows = find_nearest(times, times[:count] + detector.delay_s).clip(
                max=times.searchsorted(times[:count] + self._max_delay_s + TIME_TOLERANCE_S) - 1
            )
            fields = (state.get(f"{name}.{field}") for field in DetectorOutput._fields)
            outputs[name] = DetectorOutput._make(x if x is None else x[rows] for x in fields)

        patch_shape = next(iter(outputs.values())).raw_scores.shape[2:]
        maps = np.zeros((count, len(anomaly_types), *patch_shape), np.float32)
        for name, output in outputs.items():
            detector, is_invalid = detectors[name], np.zeros((count, *patch_shape), bool)
            for other in (other for other in outputs.values() if other is not output):
                if other.invalid_mask is not None:
                    is_invalid |= other.invalid_mask
                if other.is_view_lost is not None and detector.requires_learned_view:
                    is_invalid[other.is_view_lost] = True
            for index, (group_name, group) in enumerate(detector.groups.items()):
                if not (raw_scores := output.raw_scores[:, index]).any():
                    continue
                scores = detector.normalize(group_name, raw_scores)
                scores = quantize_scores(
                    np.minimum(scores, _MAX_INVALID_SCORE, out=scores, where=is_invalid)
                )
                types = 0 if output.type_indices is None else output.type_indices[:, index]
                for type_index, anomaly_type in enumerate(group.anomaly_types):
                    target = maps[:, anomaly_types.index(anomaly_type)]
                    np.maximum(target, scores * (types == type_index), out=target)

        masks = [x.foreground_mask for x in outputs.values() if x.foreground_mask is not None]
        foreground = np.any(masks, 0)
        persistent, references = self._describe_appearance(outputs.get("appearance"), count)
        peaks, is_first = maps.max((1, 2, 3)).tolist(), "previous" not in state
        samples = zip(
            *(state[f"sample.{name}"].tolist() for name in ("frames", "times", "offsets")),
            strict=True,
        )
        return [
            AnomalyMap(
                frame,
                time,
                peaks[index],
                maps[index],
                foreground[index],
                is_first and not index,
                tuple(offset),
                references[index],
                persistent[index],
            )
            for index, (frame, time, offset) in zip(range(count), samples, strict=False)
        ]

    def _describe_appearance(
        self, output: DetectorOutput | None, count: int
    ) -> tuple[list[Array | None], list[dict[tuple[int, int], bytes]]]:
        """Return each sample's persistent scores, and the reference image at each of its peaks."""
        persistent: list[Array | None] = [None] * count
        references: list[dict[tuple[int, int], bytes]] = [{} for _ in range(count)]
        if output and (detector := get_appearance_detector(self._model.detectors)):
            assert output.persistent_scores is not None
            assert output.reference_indices is not None
            for index in np.flatnonzero(output.persistent_scores.any((1, 2))).tolist():
                persistent[index] = quantize_scores(output.persistent_scores[index])
            distances = output.raw_scores[:, 0]
            is_peak = (distances == apply_max_filter(distances, 2)) & (
                output.reference_indices >= 0
            )
            is_peak &= distances > 0.7 * distances.max((1, 2), keepdims=True)
            for index, row, column in np.argwhere(is_peak).tolist():
                image_index = output.reference_indices[index, row, column]
                references[index][row, column] = detector.model.reference_images[image_index]
        return persistent, references
