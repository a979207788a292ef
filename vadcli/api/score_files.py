"""Score a chunk of a recording or a set of stills. These functions run in the workers."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

from vadcli.api.chunk_scorer import (
    ChunkScorer,
    measure_context,
    measure_lookahead,
    select_lookahead,
)
from vadcli.api.tabulate import replace_tail, select_rendered_files, write_tables
from vadcli.api.workers import Outcome
from vadcli.errors import StaleResultError, VadError, wrap_unexpected_errors
from vadcli.events.anomaly_map import ScoredFrame
from vadcli.events.roi import RoiFilter
from vadcli.inference.checkpoint import load_checkpoint, save_checkpoint
from vadcli.inference.scorer import SCORER_VERSION
from vadcli.models.model import ImageModel, Model, VideoModel, load_model
from vadcli.networks.devices import get_worker_device, wrap_out_of_memory
from vadcli.networks.thread_limits import limit_to_one_thread
from vadcli.preprocessing.state import State
from vadcli.progress import track_progress
from vadcli.rendering.contact_sheets import write_contact_sheet
from vadcli.results.manifest import CONTACT_SHEET, EVENTS, MAPS, SCORES, Manifest
from vadcli.results.maps import MapWriter
from vadcli.results.names import open_source_transaction
from vadcli.results.result import Result
from vadcli.results.store import ResultTransaction, get_work_path
from vadcli.results.tables import Still, write_stills
from vadcli.video.clips import Clip
from vadcli.video.recordings import RecordingFile

DURATION_TOLERANCE_S = 0.01


@dataclass(frozen=True)
class WorkerConfig:
    output_directory: Path
    model_path: Path
    model_id: str
    device: str
    fps: float
    task_index: int = 0
    """Distributes tasks over a machine's GPUs."""

    def load_model(self) -> Model:
        with wrap_out_of_memory():
            device = get_worker_device(self.device, self.task_index)
            return _load_cached_model(self.model_path, self.model_id, device)


@dataclass(frozen=True)
class ChunkJob:
    files: tuple[RecordingFile, ...]
    """Consecutive files: the context, the chunk's selected files, and the lookahead."""
    chunk_indices: range
    """The indices into `files` of the chunk's selected files."""
    offset_s: float
    """The duration of the chunk's files before the first selected one."""
    lookahead_s: float
    """How much video must follow a frame for its score to be final."""
    pending_manifests: Mapping[int, Manifest]
    """By index into `files`, the manifests of the results to write."""
    provisional_results: Mapping[int, Result]
    """By index into `files`, stored results whose last scores lack the video that follows."""
    save_checkpoint: bool
    """Whether a recorder may append a file after the last one."""


@lru_cache(maxsize=16)
def _load_cached_model(path: Path, model_id: str, device: str) -> Model:
    model = load_model(path)
    if model.id != model_id:
        raise VadError(f"{path} changed while clips were being scored")
    return model.to(device)


def score_image_set(
    config: WorkerConfig, clip: Clip, manifest: Manifest, _thread_count: int
) -> list[Result]:
    model = config.load_model()
    assert isinstance(model, ImageModel)
    with wrap_out_of_memory():
        write_files = partial(_write_stills_files, model, clip)
        return [_store_result(config.output_directory, clip, manifest, write_files)]


def score_chunk(config: WorkerConfig, job: ChunkJob, thread_count: int) -> Iterator[Outcome]:
    """Yield a result or an error for each pending file, and each finalized provisional result."""
    start = 0
    while any(index >= start for index in (*job.pending_manifests, *job.provisional_results)):
        # The scorer restarts after a failed file. The following results record their shorter
        # context, so that the next run rescores them.
        start = yield from _score_files(config, job, start, thread_count)


def _score_files(
    config: WorkerConfig, job: ChunkJob, context_start: int, thread_count: int
) -> Generator[Outcome, None, int]:
    """Score from `job.files[context_start]` until a file fails, and return the next index."""
    indices = sorted(
        index
        for index in (*job.pending_manifests, *job.provisional_results)
        if index >= context_start
    )
    files = [*job.files[: indices[-1] + 1]]
    files += select_lookahead(job.files, indices[-1], job.lookahead_s)
    contexts_s, index = measure_context(files[context_start:]), indices[0]
    try:
        with wrap_unexpected_errors(files[index].clip.path):
            model = config.load_model()  # before the thread limit, since it may import torch
        with (
            wrap_unexpected_errors(files[index].clip.path),
            wrap_out_of_memory(),
            limit_to_one_thread(),
        ):
            assert isinstance(model, VideoModel)
            checkpoint = None if context_start else _load_checkpoint(config, job)
            start, states = checkpoint or (context_start, None)
            chunk_scorer = ChunkScorer(
                model,
                files,
                start=start,
                context_file_count=job.chunk_indices.start,
                offset_s=job.offset_s,
                exact_indices=indices,
                fps=config.fps,
                thread_count=thread_count,
                states=states,
            )

            def measure_read_lookahead(index: int) -> float:
                end = chunk_scorer.end_index if chunk_scorer.read_error else len(files)
                return measure_lookahead(files[:end], index, job.lookahead_s)

            def write_files(
                rows: Iterable[ScoredFrame], transaction: ResultTransaction, manifest: Manifest
            ) -> Manifest:
                manifest = _write_video_files(chunk_scorer, index, rows, transaction, manifest)
                return replace(
                    manifest,
                    context_s=round(contexts_s[index - context_start], 3),
                    lookahead_s=measure_read_lookahead(index),
                )

            with closing(chunk_scorer.score_files()) as scored_files:
                for next_index, rows in _select_files(scored_files, indices):
                    if chunk_scorer.read_error and next_index > chunk_scorer.end_index:
                        break
                    index = next_index
                    if manifest := job.pending_manifests.get(index):
                        manifest = replace(manifest, anomaly_types=model.anomaly_types)
                        clip, write = files[index].clip, partial(write_files, rows)
                        with wrap_unexpected_errors(clip.path):
                            yield _store_result(config.output_directory, clip, manifest, write)
                        continue
                    result = job.provisional_results[index]
                    tail_start_s = result.manifest.duration_s - job.lookahead_s
                    tail = [row for row in rows if row.time >= tail_start_s]
                    if index < chunk_scorer.end_index:
                        yield _finalize_result(result, tail, measure_read_lookahead(index))
            if chunk_scorer.read_error:  # in a file that needed no result
                return chunk_scorer.end_index + 1
            if job.save_checkpoint and not context_start and index == len(job.files) - 1:
                key = _compute_checkpoint_key(config, job, len(files))
                save_checkpoint(_get_checkpoint_path(config, job), key, chunk_scorer.get_states())
    except VadError as error:
        yield error
        return index + 1
    return len(job.files)


def _select_files(
    scored_files: Iterable[tuple[int, Iterator[ScoredFrame]]], indices: Sequence[int]
) -> Iterator[tuple[int, Iterable[ScoredFrame]]]:
    """Yield the files at the ascending `indices`, including those that have no frames."""
    remaining = deque(indices)
    for index, rows in scored_files:
        while remaining and remaining[0] <= index:
            selected_index = remaining.popleft()
            yield selected_index, rows if selected_index == index else ()
    yield from ((index, ()) for index in remaining)


def _get_checkpoint_path(config: WorkerConfig, job: ChunkJob) -> Path:
    return get_work_path(config.output_directory, job.files[0].series).with_suffix(".checkpoint")


def _compute_checkpoint_key(config: WorkerConfig, job: ChunkJob, file_count: int) -> str:
    """Return a key that identifies the state of a scorer that has read `job.files[:file_count]`."""
    first, last = job.files[0], job.files[file_count - 1]
    video = (
        first.clip.absolute_path,
        file_count,
        last.clip.absolute_path,
        last.clip.compute_fingerprint(),
        last.selected_range,
    )
    timing = job.chunk_indices.start, job.offset_s, str(last.start_time), config.fps
    return ascii((config.model_id, SCORER_VERSION, video, timing))


def _load_checkpoint(config: WorkerConfig, job: ChunkJob) -> tuple[int, dict[str, State]] | None:
    """Return the index of the first new file, and the states after all earlier files."""
    path = _get_checkpoint_path(config, job)
    path.with_suffix(".bookmark").unlink(missing_ok=True)  # the pickle of earlier releases
    start = min(job.pending_manifests, default=job.chunk_indices.stop)
    # The states hold only the frames that were still provisional when they were saved.
    if not 0 < start < len(job.files) or any(
        result.manifest.lookahead_s + DURATION_TOLERANCE_S
        < measure_lookahead(job.files[:start], index, job.lookahead_s)
        for index, result in job.provisional_results.items()
    ):
        return None
    states = load_checkpoint(path, _compute_checkpoint_key(config, job, start))
    return (start, states) if states else None


def _finalize_result(result: Result, tail: Sequence[ScoredFrame], lookahead_s: float) -> Outcome:
    try:
        with wrap_unexpected_errors(result.folder):
            return replace_tail(result, tail, lookahead_s)
    except VadError as error:
        return error


def _store_result(
    output_directory: Path,
    clip: Clip,
    manifest: Manifest,
    write_files: Callable[[ResultTransaction, Manifest], Manifest],
) -> Result:
    with open_source_transaction(output_directory, clip, manifest.clip) as transaction:
        directory, previous, archive_directory = transaction.directory, transaction.manifest, None
        if clip.files and directory.resolve() == clip.path.resolve():
            raise VadError(f"{clip.path}: is also the directory of its results; change --out")
        manifest = replace(
            manifest,
            clip=directory.relative_to(output_directory).as_posix(),
            source_hash=clip.hash_content(),
            source_tail_hash=clip.hash_tail(manifest.fingerprint.size_bytes),
        )
        manifest = write_files(transaction, manifest)
        if previous and not _contains_previous_source(Result(directory, previous), manifest, clip):
            manifest = replace(manifest, is_source_replaced=True)
            if rendered_files := select_rendered_files(transaction.find_intact_files()):
                archive_directory = transaction.archive_files(rendered_files)
        elif previous:
            previous_hashes = {*previous.previous_source_hashes, previous.source_hash} - {
                manifest.source_hash,
                "",
            }
            manifest = replace(
                manifest,
                is_source_replaced=previous.is_source_replaced,
                previous_source_hashes=tuple(sorted(previous_hashes)),
            )
        manifest = transaction.commit(manifest, set(), flush=bool(previous))
        return Result(directory, manifest, archive_directory=archive_directory)


def _contains_previous_source(previous_result: Result, manifest: Manifest, clip: Clip) -> bool:
    """Return whether `clip` is the source of `previous_result`, perhaps with data appended."""
    previous = previous_result.manifest
    if not previous.source_hash:
        return previous.fingerprint == manifest.fingerprint
    if previous.source_hash == manifest.source_hash:
        return True
    if (
        previous.source_tail_hash
        and previous.fingerprint.size_bytes < manifest.fingerprint.size_bytes
    ):
        return previous.source_tail_hash == clip.hash_tail(previous.fingerprint.size_bytes)
    if previous.source_hash == clip.hash_content(previous.fingerprint.size_bytes):
        return True
    with suppress(StaleResultError):  # new stills may sort anywhere among the previous ones
        has_new_stills = (
            previous.is_image_set
            and manifest.fingerprint.file_count > previous.fingerprint.file_count
        )
        return has_new_stills and all(
            (previous_result.image_directory / still.file).exists()
            for still in previous_result.stills
        )
    return False


def _write_video_files(
    chunk_scorer: ChunkScorer,
    index: int,
    rows: Iterable[ScoredFrame],
    transaction: ResultTransaction,
    manifest: Manifest,
) -> Manifest:
    def check_read() -> None:
        if chunk_scorer.read_error and index >= chunk_scorer.end_index:
            raise chunk_scorer.read_error

    transaction.check_writable(SCORES, EVENTS, MAPS)
    check_read()
    file = chunk_scorer.get_file(index)
    manifest = replace(manifest, size=file.reader.size)
    if manifest.since_s:
        rows = _drop_rows_before(rows, manifest.since_s)
    with MapWriter(transaction.staging_directory / MAPS) as map_writer:
        rows = map(
            RoiFilter(manifest.roi, manifest.anomaly_types).filter_row, map_writer.store_rows(rows)
        )
        manifest = write_tables(transaction.staging_directory, rows, manifest)
    check_read()
    return replace(
        manifest,
        frame_count=file.reader.frame_count,
        duration_s=round(file.duration_s, 6),
        is_seekable=file.reader.seekable,
        gaps=tuple(file.reader.gaps),
        warnings=tuple(chunk_scorer.scorer.pop_warnings()),
    )


def _drop_rows_before(rows: Iterable[ScoredFrame], start_s: float) -> Iterator[ScoredFrame]:
    """Yield at least the last row, because a header's duration may exceed its frames'."""
    row = None
    for row in rows:
        if row.time >= start_s - 1e-3:
            yield row
    if row and row.time < start_s - 1e-3:
        yield row


def _write_stills_files(
    model: ImageModel, clip: Clip, transaction: ResultTransaction, manifest: Manifest
) -> Manifest:
    transaction.check_writable(SCORES, CONTACT_SHEET)
    from vadcli.inference.images import score_images  # imports torch

    read_errors: list[VadError] = []
    directory = clip.path if clip.path.is_dir() else clip.path.parent
    scored_images = track_progress(
        score_images(model, clip.files, read_errors), manifest.clip, "image", len(clip.files)
    )
    stills = [
        Still(path.relative_to(directory).as_posix(), score, class_name)
        for path, score, class_name in scored_images
    ]
    if not stills:
        raise read_errors[0]
    write_stills(transaction.staging_directory / SCORES, stills, manifest.rules.threshold)
    write_contact_sheet(
        transaction.staging_directory / CONTACT_SHEET, directory, stills, manifest.rules.threshold
    )
    return replace(manifest, frame_count=len(stills), warnings=tuple(map(str, read_errors)))
