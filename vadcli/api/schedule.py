"""Decide which clips need scoring, and group them into tasks.

Whatever was scored before, the results converge to those of one run over all files. A stored
result is reused only if it had as much preceding video (context) as that run would give it, and
none of that video has changed, nor its time within its chunk. If it lacks only the video that
follows (lookahead), just its last scores are replaced. Deleting a file never causes rescoring.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from vadcli.api.camera_settings import SettingsResolver
from vadcli.api.chunk_scorer import (
    compute_lookahead_s,
    measure_context,
    measure_lookahead,
    select_lookahead,
)
from vadcli.api.inputs import TimeOptions
from vadcli.api.render import RenderOptions
from vadcli.api.score_files import (
    DURATION_TOLERANCE_S,
    ChunkJob,
    WorkerConfig,
    score_chunk,
    score_image_set,
)
from vadcli.api.tabulate import select_rendered_files
from vadcli.api.workers import Task
from vadcli.errors import VadError, wrap_unexpected_errors
from vadcli.inference.scorer import CONTEXT_S
from vadcli.models.model import VideoModel
from vadcli.models.scene import check_source
from vadcli.processes import estimate_scoring_cost
from vadcli.results.checksums import is_intact
from vadcli.results.manifest import JOINED_LIVE, MAPS, SCORES, Manifest
from vadcli.results.names import ResultNameAllocator
from vadcli.results.result import Result
from vadcli.text import format_iso_time
from vadcli.video.chunks import VideoChunk, assign_chunk_ids, split_into_chunks
from vadcli.video.clips import MANIFEST_FILE_NAME, Clip
from vadcli.video.probe import VideoMetadata
from vadcli.video.recordings import (
    CachedProbe,
    RecordingFile,
    RecordingPlan,
    get_camera_name,
    get_relative_path,
    get_series,
)


class Schedule:
    """The work of one `score` call. `template` holds the manifest fields that all results share."""

    def __init__(
        self,
        config: WorkerConfig,
        template: Manifest,
        settings: SettingsResolver,
        clips: Sequence[Clip],
        out: Path,
        errors: list[VadError],
        result_directories: Sequence[Path] | None = None,
    ) -> None:
        self._config, self._template, self._settings = config, template, settings
        self._clips, self._out, self._errors = clips, out, errors
        self._allocator = ResultNameAllocator(out, result_directories)
        self._names = {
            clip.absolute_path: name
            for clip, name in zip(clips, self._allocator.allocate_names(clips), strict=True)
        }
        self._requested_sources = set(self._names)
        self._pending_sources: set[Path] = set()
        self._changed_sources: set[Path] = set()
        self.tasks: list[Task] = []
        self.reused_results: list[tuple[Result, dict[str, Any]]] = []
        """Requested results that need no scoring, each with the manifest fields to update."""
        self.neighbor_results: list[Result] = []
        """Stored results of the other files of the same series."""
        self.invalidated_results: list[Result] = []
        """Results that are rescored because a file in their context has changed."""
        self.previous_render_options: dict[str, RenderOptions] = {}
        """By source, the media of results that are rescored without having been requested."""
        self.selected_files: list[RecordingFile] = []
        """The requested files within the time range."""

    def add_stills(self) -> None:
        for clip in self._clips:
            with self._collect_errors(clip):
                manifest = self._create_manifest(clip, self._template.camera)
                if not self._try_reuse(clip, manifest):
                    config = self._create_task_config()
                    function = partial(score_image_set, config, _make_absolute(clip), manifest)
                    self.tasks.append(Task(clip.path, clip.size_bytes, function))

    def add_videos(self, model: VideoModel, time_options: TimeOptions) -> RecordingPlan:
        clips = [*self._clips, *([] if time_options.start_time else self._add_neighbors())]
        cached_probes = {
            clip.absolute_path: probe
            for clip in clips
            if (probe := _get_cached_probe(clip, self._get_stored_manifest(clip)))
        }
        plan = time_options.plan_recordings(clips, self._config.fps, cached_probes)
        newest_clips = {files[-1].series: files[-1].clip for files in plan.recordings}
        for files in plan.recordings:
            may_grow = files[-1].clip is newest_clips[files[-1].series]
            lookahead_s = compute_lookahead_s(model, files)
            files = self._select_scored_successors(files)
            files = self._select_provisional_predecessors(files, lookahead_s)
            self._add_recording(files, model, lookahead_s, may_grow)
        return plan

    def _add_neighbors(self) -> list[Clip]:
        """Return the files of earlier runs that may belong to the requested recordings."""
        requested_names, neighbors = set(self._names.values()), []
        other_names = [
            name for name in self._allocator.stored_manifests if name not in requested_names
        ]
        series = {get_series(clip)[0] for clip in self._clips} if other_names else set()
        for name in other_names:
            if (manifest := self._allocator.stored_manifests[name]).header_duration_s:
                clip = Clip(Path(manifest.source))
                if get_series(clip)[0] in series and clip.path.is_file():
                    self.neighbor_results.append(Result(self._out / name, manifest))
                    if clip.absolute_path not in self._names:
                        self._names[clip.absolute_path] = name
                        neighbors.append(clip)
        return neighbors

    def _select_scored_successors(self, recording: Sequence[RecordingFile]) -> list[RecordingFile]:
        """Also select the scored files after the time range, which new files may invalidate."""
        files = list(recording[:1])
        for file in recording[1:]:
            is_successor = (
                not file.selected_range
                and files[-1].selected_range
                and files[-1].selected_range[1] == math.inf
            )
            if is_successor and (stored := self._get_stored_manifest(file.clip)):
                self._requested_sources.discard(file.clip.absolute_path)
                file = replace(file, selected_range=(0, stored.until_s or math.inf))
            files.append(file)
        return files

    def _select_provisional_predecessors(
        self, recording: Sequence[RecordingFile], lookahead_s: float
    ) -> list[RecordingFile]:
        """Also select the scored files whose lookahead extends into the time range."""
        files, distance_s = list(recording), math.inf
        for index, file in reversed(list(enumerate(recording))):
            if file.selected_range:
                distance_s = math.inf if file.selected_range[0] else 0
                continue
            stored = self._get_stored_manifest(file.clip)
            if stored and stored.until_s is None and distance_s < lookahead_s:
                self._requested_sources.discard(file.clip.absolute_path)
                files[index] = replace(file, selected_range=(stored.since_s, math.inf))
            distance_s += file.metadata.duration_s if files[index].selected_range else math.inf
        return files

    def _add_recording(
        self, files: list[RecordingFile], model: VideoModel, lookahead_s: float, may_grow: bool
    ) -> None:
        change_distance_s = math.inf  # from the end of the last changed video to the current file
        chunk_ids, is_shifted, planned_chunks = assign_chunk_ids(files), False, []
        for start, chunk in split_into_chunks(files):
            extended_files = chunk.prepend_context(files[:start], CONTEXT_S).files
            contexts_s = measure_context(extended_files)[-len(chunk.files) :]
            pending_manifests = {}
            for index, (file, context_s) in enumerate(zip(chunk.files, contexts_s, strict=True)):
                stored = self._get_stored_manifest(file.clip)
                with self._collect_errors(file.clip):
                    if stored and _has_different_predecessor(file, stored):
                        change_distance_s, is_shifted = 0, True
                    # Inserted video changes which frames are sampled up to the end of its chunk.
                    # Without clock times, it also moves the boundaries of all later chunks.
                    if (
                        file.start_time
                        and not index
                        and (not start or chunk_ids[start - 1] != chunk_ids[start])
                    ):
                        is_shifted = False
                    if not (stored and stored.matches_clip(file.clip, trust_mtime=True)):
                        self._changed_sources.add(file.clip.absolute_path)
                    distance_s = 0 if is_shifted else change_distance_s
                    if manifest := self._plan_file(file, model, context_s, distance_s):
                        pending_manifests[index] = manifest
                        self._pending_sources.add(file.clip.absolute_path)
                change_distance_s += file.metadata.duration_s
                # A file without a result is covered by the `context_s` of its successors.
                if stored and self._has_new_content(file):
                    change_distance_s = 0
                    is_shifted |= stored.header_duration_s != file.metadata.duration_s
            planned_chunks.append((range(start, start + len(chunk.files)), pending_manifests))
        # A chunk's provisional results depend on which files of the next chunk are pending.
        for indices, pending_manifests in planned_chunks:
            skipped_files = files[chunk_ids.index(chunk_ids[indices.start]) : indices.start]
            self._add_task(
                files,
                indices,
                pending_manifests,
                offset_s=math.fsum(file.metadata.duration_s for file in skipped_files),
                lookahead_s=lookahead_s,
                save_checkpoint=may_grow
                and indices.stop == len(files)
                and bool(files[-1].previous_path),
            )

    def _plan_file(
        self, file: RecordingFile, model: VideoModel, context_s: float, change_distance_s: float
    ) -> Manifest | None:
        """Return the manifest to score `file` with, or None if it needs no scoring."""
        clip, stored = file.clip, self._get_stored_manifest(file.clip)
        required_context_s = min(context_s, CONTEXT_S - (stored.since_s if stored else 0))
        required_context_s -= DURATION_TOLERANCE_S
        has_changed_context = change_distance_s < required_context_s
        is_outdated = has_changed_context or not stored or stored.context_s < required_context_s

        if clip.absolute_path in self._requested_sources:
            self.selected_files.append(file)
            if (
                not stored
                and ((directory := self._get_directory(clip)) / MANIFEST_FILE_NAME).exists()
            ):
                Manifest.read(directory)  # a damaged one raises here, and the file remains context
            manifest, history = self._create_video_manifest(file), model.history
            if (
                stored
                and stored.model_id in history.ancestors
                and not history.trim_learned_range(file).selected_range
            ):
                # Rescoring video that the model has since learned would only erase its events.
                is_reused = self._try_reuse(clip, replace(manifest, model_id=stored.model_id))
            else:
                is_reused = not is_outdated and self._try_reuse(clip, manifest)
            if is_reused:
                return None
        else:
            needs_scoring = is_outdated or clip.absolute_path in self._changed_sources
            if not (stored and needs_scoring and self._is_from_current_scorer(stored)):
                return None
            manifest = self._create_video_manifest(file)
            if not _has_same_timing(stored, manifest):
                return None
            previous_result = Result(self._get_directory(clip), stored)
            self.previous_render_options[stored.source] = RenderOptions.from_result(previous_result)

        check_source(model, clip, file.metadata.size, self._config.fps)
        if stored and has_changed_context:
            self.invalidated_results.append(Result(self._get_directory(clip), stored))
        return _extend_time_range(manifest, stored) if stored else manifest

    def _add_task(
        self,
        recording: list[RecordingFile],
        indices: range,
        pending_manifests: dict[int, Manifest],
        *,
        offset_s: float,
        lookahead_s: float,
        save_checkpoint: bool,
    ) -> None:
        """Add a task for the files of `recording` at `indices`, unless it has nothing to do."""
        chunk_files = recording[indices.start : indices.stop]
        for index, manifest in pending_manifests.items():
            time_range = manifest.since_s, manifest.until_s or math.inf
            chunk_files[index] = replace(chunk_files[index], selected_range=time_range)
        chunk = VideoChunk(tuple(chunk_files)).prepend_context(
            recording[: indices.start], CONTEXT_S
        )
        chunk_indices = range(len(chunk.files) - len(indices), len(chunk.files))
        files = [*chunk.files]
        files += select_lookahead([files[-1], *recording[indices.stop :]], 0, lookahead_s)
        pending_manifests = {chunk_indices[index]: x for index, x in pending_manifests.items()}
        provisional_results = {
            index: result
            for index in chunk_indices
            if (result := self._find_provisional_result(files, index, lookahead_s))
        }
        if not (pending_manifests or provisional_results):
            return
        job = ChunkJob(
            files=tuple(replace(file, clip=_make_absolute(file.clip)) for file in files),
            chunk_indices=chunk_indices,
            offset_s=offset_s,
            lookahead_s=lookahead_s,
            pending_manifests=pending_manifests,
            provisional_results=provisional_results,
            save_checkpoint=save_checkpoint,
        )
        cost = sum(
            estimate_scoring_cost(manifest.fingerprint.size_bytes, files[index].selected_duration_s)
            for index, manifest in pending_manifests.items()
        )
        subject = files[min(pending_manifests or provisional_results)].clip.path
        function = partial(score_chunk, self._create_task_config(), job)
        self.tasks.append(Task(subject, cost, function))

    def _find_provisional_result(
        self, files: Sequence[RecordingFile], index: int, lookahead_s: float
    ) -> Result | None:
        """Return the stored result of `files[index]` if only its lookahead is missing or stale."""
        clip = files[index].clip
        stored = self._get_stored_manifest(clip)
        if (
            stored
            and clip.absolute_path not in self._pending_sources
            and clip.absolute_path not in self._changed_sources
            and stored.until_s is None
            and stored.join_signature != JOINED_LIVE
            and self._is_from_current_scorer(stored)
            and (
                stored.lookahead_s + DURATION_TOLERANCE_S
                < measure_lookahead(files, index, lookahead_s)
                or any(map(self._has_new_content, select_lookahead(files, index, lookahead_s)))
            )
        ):
            return Result(self._get_directory(clip).absolute(), stored)
        return None

    def _has_new_content(self, file: RecordingFile) -> bool:
        """Return whether this run scores `file`, and it is new or has changed."""
        source = file.clip.absolute_path
        return source in self._changed_sources and source in self._pending_sources

    def _get_directory(self, clip: Clip) -> Path:
        return self._out / self._names[clip.absolute_path]

    def _get_stored_manifest(self, clip: Clip) -> Manifest | None:
        return self._allocator.stored_manifests.get(self._names[clip.absolute_path])

    def _is_from_current_scorer(self, stored: Manifest) -> bool:
        return (stored.model_id, stored.scorer_version) == (
            self._template.model_id,
            self._template.scorer_version,
        )

    def _create_task_config(self) -> WorkerConfig:
        return replace(self._config, task_index=len(self.tasks))

    def _create_manifest(self, clip: Clip, camera: str, **fields: Any) -> Manifest:
        stored = self._get_stored_manifest(clip)
        default_camera = clip.absolute_path.parent.name  # as in Result.camera
        settings = self._settings.resolve(
            camera or default_camera, (stored.camera or default_camera) if stored else ""
        )
        return replace(
            self._template,
            clip=self._names[clip.absolute_path],
            source=str(clip.absolute_path),
            fingerprint=clip.compute_fingerprint(),
            camera=camera,
            **settings.to_manifest_fields(),
            **fields,
        )

    def _create_video_manifest(self, file: RecordingFile) -> Manifest:
        clip, (since_s, until_s) = file.clip, file.selected_range or (0, 0)
        stored = self._get_stored_manifest(clip) or self._template
        requested_camera = (
            self._template.camera if clip.absolute_path in self._requested_sources else ""
        )
        predecessor = get_relative_path(file.previous_path, clip.absolute_path)
        return self._create_manifest(
            clip,
            camera=requested_camera or stored.camera or get_camera_name(file.series),
            fps=None if clip.has_frame_rate else self._config.fps,
            start_time=format_iso_time(file.start_time),
            previous_file=predecessor,
            continued_file=predecessor if file.is_continuation else "",
            header_duration_s=file.metadata.duration_s,
            header_creation_time=format_iso_time(file.metadata.creation_time),
            since_s=since_s,
            until_s=until_s if until_s < math.inf else None,
        )

    def _try_reuse(self, clip: Clip, manifest: Manifest) -> bool:
        """Add the stored result to `reused_results` if it has the scores that `manifest` needs."""
        stored, directory = self._get_stored_manifest(clip), self._get_directory(clip)
        if not (stored and _is_result_reusable(stored, manifest)):
            return False
        # Files that are about to be read or rendered from are hashed, whatever their mtime.
        has_new_settings = (stored.rules, stored.roi) != (manifest.rules, manifest.roi)
        will_read = has_new_settings or stored.has_outdated_media
        will_render = will_read and select_rendered_files(stored.checksums)
        is_unchanged = stored.fingerprint == manifest.fingerprint and not will_render
        if not (is_unchanged or stored.matches_clip(clip)) or not all(
            is_intact(directory / name, stored.checksums.get(name, ""), trust_mtime=not will_read)
            for name in ([SCORES] if stored.is_image_set else [SCORES, MAPS])
        ):
            return False
        field_names = ["source", "fingerprint", "rules", "roi", "camera"]
        field_names += ["previous_file"] if manifest.previous_file else []
        updates = {name: getattr(manifest, name) for name in field_names}
        self.reused_results.append((Result(directory, stored, is_reused=True), updates))
        return True

    @contextmanager
    def _collect_errors(self, clip: Clip) -> Iterator[None]:
        try:
            with wrap_unexpected_errors(clip.path):
                yield
        except VadError as error:
            self._errors.append(error)


def _is_result_reusable(stored: Manifest, requested: Manifest) -> bool:
    """Return whether `stored` has the requested model and timing, and covers the time range."""
    return (
        (stored.model_id, stored.scorer_version) == (requested.model_id, requested.scorer_version)
        and _has_same_timing(stored, requested)
        and stored.since_s <= requested.since_s
        and (stored.until_s or math.inf) >= (requested.until_s or math.inf)
    )


def _has_same_timing(stored: Manifest, requested: Manifest) -> bool:
    return stored.fps == requested.fps and (
        requested.start_time in ("", stored.start_time)
        or stored.get_clock_time(0) == requested.get_clock_time(0)
    )


def _has_different_predecessor(file: RecordingFile, stored: Manifest) -> bool:
    """Return whether `file` continues another file than it did when it was scored."""
    if (
        not file.is_continuation
        or get_relative_path(file.previous_path, file.clip.absolute_path) == stored.continued_file
    ):
        return False
    # Deleting a very short file joins its neighbors, which must not cause rescoring.
    return (
        not stored.continued_file
        or (file.clip.absolute_path.parent / stored.continued_file).exists()
    )


def _get_cached_probe(clip: Clip, stored: Manifest | None) -> CachedProbe | None:
    if (
        not (stored and stored.header_duration_s and stored.duration_s and stored.frame_count)
        or stored.fps
    ):
        return None
    with suppress(VadError, ValueError):  # the file is probed instead, which reports any error
        if stored.fingerprint == clip.compute_fingerprint():
            creation_time = (
                datetime.fromisoformat(stored.header_creation_time)
                if stored.header_creation_time
                else None
            )
            frame_interval_s = (stored.until_s or stored.duration_s) / stored.frame_count
            return CachedProbe(
                VideoMetadata(
                    stored.size, frame_interval_s, stored.header_duration_s, creation_time
                ),
                stored.previous_file,
                bool(stored.continued_file) and stored.continued_file == stored.previous_file,
            )
    return None


def _extend_time_range(manifest: Manifest, stored: Manifest) -> Manifest:
    """Include the range of `stored`, so that scoring part of a file never discards the rest."""
    until_s = manifest.until_s and stored.until_s and max(manifest.until_s, stored.until_s)
    return replace(manifest, since_s=min(manifest.since_s, stored.since_s), until_s=until_s)


def _make_absolute(clip: Clip) -> Clip:
    files = tuple(path.absolute() for path in clip.files)
    return replace(clip, path=clip.path.absolute(), files=files)
