"""The inference loop for files, streams and frames in memory."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime

from vadcli.detectors.protocol import InferenceContext
from vadcli.events.anomaly_map import ScoredFrame
from vadcli.inference.fusion import ScoreFusion
from vadcli.inference.pipeline import (
    BATCH_SIZE,
    create_sampler,
    extract_features,
    run_detectors,
    smooth_timestamps,
)
from vadcli.models.model import VideoModel
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.preprocessor import preprocess_samples
from vadcli.preprocessing.sampling import Sample
from vadcli.preprocessing.state import State
from vadcli.preprocessing.timestamp_smoother import TimestampSmoother
from vadcli.video.frame import Frame
from vadcli.video.prefetch import map_prefetched

SCORER_VERSION = 6
"""Increases whenever the same model would give other scores, so that no stale result is reused."""
CONTEXT_S = 330.0
"""The scorer's state depends on at most this much earlier video, except while a condition lasts:
a visit at an unusual hour, a frozen image, or a view that cannot be registered."""
_MAX_FEATURE_THREADS = 4
_MIN_SLOW_S, _MIN_SLOW_FRACTION = 5.0, 0.1
"""How much video must have too low a frame rate for a warning."""


@dataclass
class _WorkItem:
    """Consecutive frames: undamaged ones, then damaged ones."""

    indices: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    batch: FrameBatch | None = None
    is_segment_end: bool = False
    unscored: list[ScoredFrame] = field(default_factory=list)


class Scorer:
    """Scores one recording. Neither the batch size nor its division into files changes a score."""

    def __init__(
        self,
        model: VideoModel,
        batch_size: int = BATCH_SIZE,
        start_time: datetime | None = None,
        states: dict[str, State] | None = None,
    ) -> None:
        """`start_time` is the clock time of second 0. `states` resumes an earlier scorer."""
        self._model, self._batch_size = model, batch_size
        self.states = states or {}
        """The complete state by stage, once `score` has been exhausted."""
        self._context = InferenceContext(
            model.backgrounds, start_time.timestamp() if start_time else None
        )
        self._smoother = TimestampSmoother(self._get_state("timestamps"))
        self._sampler = create_sampler(self._get_state("sampler"), model.camera, model.detectors)
        self._fusion = ScoreFusion(model, self._get_state("fusion"))
        self._samples: list[Sample] = []
        self._item = _WorkItem()

    def score(self, frames: Iterable[Frame], threads: int = 1) -> Generator[ScoredFrame]:
        """Yield the frames whose scores are final. The last second or two wait for more video."""
        items = self._read_items(frames)
        prepared: AbstractContextManager[Iterator[_WorkItem]]
        if threads == 1 or self._model.device == "mps":  # MPS aborts if two threads use it
            prepared = nullcontext(map(self._extract_features, items))
        else:
            thread_count = min(threads - 1, _MAX_FEATURE_THREADS)
            prepared = map_prefetched(self._extract_features, items, thread_count)
        with prepared as ready:
            for item in ready:
                yield from self._score_item(item)

    def add(self, frame: Frame) -> list[ScoredFrame]:
        """Like `score`, for one frame. It buffers frames until a batch is full."""
        return self._score_items(self._add_frames(self._smoother.add(frame)))

    def finish(self) -> list[ScoredFrame]:
        """Return all remaining frames, as at the end of the recording."""
        items = list(self._add_frames(self._smoother.flush()))
        return self._score_items([*items, self._close_item(is_segment_end=True)])

    def peek_remaining(self) -> list[ScoredFrame]:
        """Return what `finish` would after `score`, and leave the state ready for more frames."""
        return ScoreFusion(self._model, deepcopy(self.states["fusion"])).pop_frames(True)

    def pop_warnings(self) -> list[str]:
        """Return the warnings that apply to the video so far, each only once."""
        model, counters = self._model, self._get_state("counters")
        warnings = {
            name: message
            for name, detector in model.detectors.items()
            for message in detector.get_warnings(self._get_state(name))
        }
        warnings = dict(list(warnings.items())[-1:])  # the last detector's explains the others
        min_slow_s = max(_MIN_SLOW_S, _MIN_SLOW_FRACTION * counters.get("total_s", 0))
        if "motion" in model.detectors and counters.get("slow_s", 0) > min_slow_s:
            warnings["frame_rate"] = (
                f"where frames are over {model.camera.max_step_s:.2g} s apart, "
                "motion, paths and directions are not scored"
            )
        returned = self._get_state("warnings")
        messages = [message for name, message in warnings.items() if name not in returned]
        returned |= dict.fromkeys(warnings, True)
        return messages

    def _get_state(self, stage: str) -> State:
        return self.states.setdefault(stage, {})

    def _read_items(self, frames: Iterable[Frame]) -> Iterator[_WorkItem]:
        yield from self._add_frames(smooth_timestamps(frames, self._get_state("timestamps")))
        yield self._close_item()

    def _add_frames(self, timed_frames: Iterable[tuple[Frame, float]]) -> Iterator[_WorkItem]:
        for frame, time in timed_frames:
            if frame.follows_discontinuity or not frame.is_undamaged:
                item = self._close_item(is_segment_end=True)
                if not frame.is_undamaged:
                    item.unscored.append(ScoredFrame(frame.index, round(frame.time, 4), 0.0, None))
                yield item
            if frame.is_undamaged:
                self._item.indices.append(frame.index)
                self._item.times.append(frame.time)
            if sample := self._sampler.add(frame, time):
                self._samples.append(sample)
                if len(self._samples) == self._batch_size:
                    yield self._close_item()

    def _close_item(self, is_segment_end: bool = False) -> _WorkItem:
        item, samples, model = self._item, self._samples, self._model
        self._item, self._samples, item.is_segment_end = _WorkItem(), [], is_segment_end
        if samples:
            state = self._get_state("preprocessor")
            item.batch = preprocess_samples(samples, state, model.camera, model.backgrounds)
        return item

    def _extract_features(self, item: _WorkItem) -> _WorkItem:
        model = self._model
        item.batch = item.batch and extract_features(model.detectors, item.batch, model.backgrounds)
        return item

    def _score_items(self, items: Iterable[_WorkItem]) -> list[ScoredFrame]:
        return [frame for item in items for frame in self._score_item(self._extract_features(item))]

    def _score_item(self, item: _WorkItem) -> list[ScoredFrame]:
        if item.indices:
            self._fusion.add_frames(item.indices, item.times)
        if batch := item.batch:
            outputs = run_detectors(self._model.detectors, batch, self.states, self._context)
            self._fusion.add_outputs(batch, outputs)
            counters = self._get_state("counters")
            steps_s = batch.steps_s[batch.steps_s[:, 1] < float("inf"), 1]
            slow_s = steps_s[steps_s > self._model.camera.max_step_s].sum()
            counters["slow_s"] = counters.get("slow_s", 0) + float(slow_s)
            counters["total_s"] = counters.get("total_s", 0) + float(steps_s.sum())
        return self._fusion.pop_frames(item.is_segment_end) + item.unscored
