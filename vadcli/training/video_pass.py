"""The single pass over the training video."""

import logging
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched, groupby

import numpy as np

from vadcli.detectors.protocol import InferenceContext
from vadcli.inference.pipeline import BATCH_SIZE, Detectors, create_sampler, smooth_timestamps
from vadcli.preprocessing.backgrounds import BackgroundModel, correlate_maps
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.preprocessor import preprocess_samples
from vadcli.preprocessing.sampling import CameraProfile, Sample
from vadcli.preprocessing.state import State
from vadcli.progress import track_progress
from vadcli.training.block_sampler import BlockSampler
from vadcli.video.chunks import VideoChunk, VideoChunkReader

log = logging.getLogger(__name__)
FOLD_COUNT = 8
_MIN_COLOR_SAMPLE_COUNT = 600
"""Short video is sampled in color more often, to give about this many images."""
_VIEW_COUNT = 400
"""About this many background views are estimated, at even intervals."""
_NEW_VIEW_CORRELATION, _MAX_REFERENCE_VIEWS = 0.8, 96


class VideoPass:
    """Yields batches, and meanwhile collects training blocks and background views."""

    def __init__(
        self,
        chunks: Sequence[VideoChunk],
        camera: CameraProfile,
        detectors: Detectors,
        fps: float,
        seed: int,
        backgrounds: BackgroundModel | None = None,
        fold_count: int = FOLD_COUNT,
    ) -> None:
        self._chunks, self._camera, self._detectors, self._fps = chunks, camera, detectors, fps
        self._references, self._fold_count = backgrounds, fold_count
        """The views against which frames are registered. New ones join as they occur."""
        self.total_s = max(sum(chunk.duration_s for chunk in chunks), camera.step_s)
        self.block_sampler = BlockSampler(camera, seed)
        self.views: list[tuple[int, BackgroundModel]] = []
        """Each with the index of its chunk."""
        self.duration_s = self.active_s = 0.0
        """Of the video that could be sampled, and of its part in which something moved."""
        self._next_view_s = 0.0

    def __iter__(self) -> Iterator[tuple[FrameBatch, InferenceContext, float]]:
        """Yield each batch with its context and the duration of the video before it."""
        starts_s = accumulate((chunk.duration_s for chunk in self._chunks), initial=0.0)
        chunks = track_progress(self._chunks, "Reading", "clip")
        for chunk_index, (chunk, start_s) in enumerate(zip(chunks, starts_s, strict=False)):
            yield from self._read_batches(chunk_index, chunk, start_s)

    def _read_batches(
        self, chunk_index: int, chunk: VideoChunk, start_s: float
    ) -> Iterator[tuple[FrameBatch, InferenceContext, float]]:
        start_s -= (first_s := (chunk.files[0].selected_range or (0, 0))[0])
        state: State = {}
        previous_s = first_s - self._camera.step_s

        def get_fold(sample: Sample) -> int:
            return assign_fold(
                start_s + first_s,
                chunk.duration_s,
                sample.time - first_s,
                self.total_s,
                self._fold_count,
            )

        for fold, fold_samples in groupby(self._read_samples(chunk_index, chunk), get_fold):
            for samples in batched(fold_samples, BATCH_SIZE):
                batch = preprocess_samples(samples, state, self._camera, self._references)
                durations_s = np.diff(batch.times, prepend=previous_s)
                durations_s[np.isinf(batch.steps_s[:, 1])] = self._camera.step_s
                self.duration_s += float(durations_s.sum())
                self.active_s += float(durations_s @ batch.active_mask.any((1, 2)))
                previous_s, time = batch.times[-1], float(batch.times[0])
                backgrounds = self._add_view(chunk_index, batch, start_s + time)
                # A recorder loses a moment between files, so each file's own clock is used.
                file, offset_s = chunk.locate_time(time)
                start_time = (
                    file.start_time.timestamp() + offset_s - time if file.start_time else None
                )
                yield (
                    batch,
                    InferenceContext(backgrounds, start_time, fold, chunk_index),
                    start_s + time,
                )

    def _read_samples(self, chunk_index: int, chunk: VideoChunk) -> Iterator[Sample]:
        camera = self._camera
        color_interval_s = min(self.total_s / _MIN_COLOR_SAMPLE_COUNT, camera.color_interval_s)
        sampler = create_sampler({}, camera, self._detectors, color_interval_s)
        reader = VideoChunkReader(chunk, self._fps, os.cpu_count() or 1)
        frames = track_progress(
            reader, chunk.path.name, "frame", round(chunk.duration_s * camera.fps)
        )
        for frame, time in smooth_timestamps(frames, {}):
            sample = sampler.add(frame, time)
            self.block_sampler.add(chunk_index, frame, time, sample)
            if sample:
                yield sample
        self.block_sampler.close_block()
        for file, part in zip(chunk.files, reader.files, strict=True):
            for gap in part.reader.gaps:
                log.warning("%s: %s", file.clip.path, gap)

    def _add_view(self, chunk_index: int, batch: FrameBatch, elapsed_s: float) -> BackgroundModel:
        is_new_chunk = (
            len(self._chunks) <= _VIEW_COUNT and self.views and self.views[-1][0] != chunk_index
        )
        if elapsed_s >= self._next_view_s or is_new_chunk or not self._references:
            self._next_view_s = elapsed_s + self.total_s / _VIEW_COUNT
            self.views.append((chunk_index, view := batch.estimate_background()))
            references = self._references or view
            similarity = correlate_maps(view.bandpass_maps, references.bandpass_maps).max()
            if similarity < _NEW_VIEW_CORRELATION and len(references) < _MAX_REFERENCE_VIEWS:
                references = BackgroundModel.concatenate([references, view])
            self._references = references
        return self._references


def assign_fold(
    chunk_start_s: float, chunk_duration_s: float, offset_s: float, total_s: float, fold_count: int
) -> int:
    """Return which of `fold_count` consecutive parts of the video a time in a chunk belongs to.

    A chunk that is no longer than a fold stays whole: its halves are too alike to test each other.
    """
    fold_s = total_s / fold_count
    offset_s = chunk_duration_s / 2 if chunk_duration_s <= fold_s else offset_s
    return min(int((chunk_start_s + offset_s) / fold_s), fold_count - 1)
