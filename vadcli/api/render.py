"""Render the overlays, event videos and contact sheets that stored results lack, without torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vadcli.api.tabulate import find_source_clip, select_rendered_files
from vadcli.api.workers import Task
from vadcli.errors import StaleResultError, wrap_errors
from vadcli.events.tracks import Event
from vadcli.rendering.contact_sheets import write_contact_sheet
from vadcli.rendering.videos import VideoRenderer, read_frames_in_ranges
from vadcli.results.clip_ranges import (
    MAX_CLIP_DURATION_S,
    ClipExportRange,
    compute_event_ranges,
    get_clip_name,
    get_overlay_range,
)
from vadcli.results.concatenation import ConcatenatedResults
from vadcli.results.manifest import CONTACT_SHEET, OVERLAY, Manifest
from vadcli.results.recordings import (
    MergedEvent,
    group_events_by_first_result,
    group_into_recordings,
)
from vadcli.results.result import Result
from vadcli.results.store import ResultTransaction
from vadcli.settings import DEFAULT_FPS
from vadcli.video.clips import Clip
from vadcli.video.frame import Frame

_OVERLAY_COST = 4
"""The time to render a file's overlay, relative to the time to score it."""


class RenderOptions(NamedTuple):
    overlay: bool
    clips: bool

    @classmethod
    def from_result(cls, result: Result, clips: bool = False) -> "RenderOptions":
        """Return the options that renew the media that `result` has, plus `clips` if set."""
        names = result.manifest.checksums.keys()
        has_clips = any(name.endswith(".mp4") for name in names - {OVERLAY})
        return cls(OVERLAY in names and (result.folder / OVERLAY).exists(), clips or has_clips)


def create_render_tasks(
    results: Iterable[Result], get_options: Callable[[Result], RenderOptions]
) -> list[Task]:
    tasks = []
    for recording in group_into_recordings(results):
        options = {result: get_options(result) for result in recording}
        needs_clips = any(result_options.clips for result_options in options.values())
        events_by_result = group_events_by_first_result(recording) if needs_clips else {}
        for index, result in enumerate(recording):
            events = events_by_result.get(result, []) if options[result].clips else []
            before, after = _find_adjacent_results(recording, index, events)
            events = [event for event in events if _needs_video(event, after)]
            overlay = options[result].overlay and not result.manifest.is_image_set
            required_names = [CONTACT_SHEET] * result.manifest.is_image_set + [OVERLAY] * overlay
            if (
                events
                or _select_outdated_files(result.manifest)
                or not all(map(result.has_intact_file, required_names))
            ):
                concatenated = ConcatenatedResults([*before, result, *after], len(before))
                work = partial(
                    _render_result,
                    [replace(file, folder=file.folder.absolute()) for file in concatenated.results],
                    len(before),
                    _collect_events_to_render(concatenated, events),
                    overlay,
                )
                cost = result.manifest.fingerprint.size_bytes * (_OVERLAY_COST if overlay else 1)
                tasks.append(Task(result.folder, cost, work))
    return tasks


def _select_outdated_files(manifest: Manifest) -> set[str]:
    names = select_rendered_files(manifest.checksums)
    return {name for name in names if manifest.has_outdated_media or name.startswith("kept/")}


def _get_video_end_s(merged_event: MergedEvent) -> float:
    """Return the latest time that the event's video shows, relative to its first file."""
    result, _, event = merged_event.segments[0]
    padded_duration_s = merged_event.duration_s + result.manifest.rules.padding
    return event.start_s + min(padded_duration_s, MAX_CLIP_DURATION_S)


def _needs_video(merged_event: MergedEvent, following_results: Sequence[Result]) -> bool:
    """Return whether the video is missing, or ends where the recording did before it grew."""
    result, event_number, _ = merged_event.segments[0]
    if not result.has_intact_file(name := get_clip_name(event_number)):
        return True
    available_s = sum(file.manifest.duration_s for file in (result, *following_results))
    start_s, end_s = result.manifest.event_video_ranges_s.get(name, (0, available_s))
    target_end_s = min(_get_video_end_s(merged_event), available_s, start_s + MAX_CLIP_DURATION_S)
    return bool(following_results) and end_s < target_end_s - 1


def _find_adjacent_results(
    recording: Sequence[Result], index: int, events: Sequence[MergedEvent]
) -> tuple[list[Result], list[Result]]:
    """Return the files before and after `recording[index]` that the media of `events` need."""
    if not events:
        return [], []
    manifest = recording[index].manifest

    def take_results(results: Sequence[Result], duration_s: float, min_count: int) -> list[Result]:
        """Return the first results that cover `duration_s`, as far as their sources exist."""
        selected: list[Result] = []
        for result in results:
            is_needed = duration_s > 0 or len(selected) < min_count
            if not (is_needed and Path(result.manifest.source).exists()):
                break
            selected.append(result)
            duration_s -= result.manifest.duration_s
        return selected

    before_s = manifest.rules.padding - min(event.segments[0].event.start_s for event in events)
    after_s = max(map(_get_video_end_s, events)) - manifest.duration_s
    # The thumbnail comes from the strongest segment, which may be later than the video's end.
    thumbnail_index = max(recording.index(event.peak_segment.result, index) for event in events)
    return (
        take_results(recording[:index][::-1], before_s, 0)[::-1],
        take_results(recording[index + 1 :], after_s, thumbnail_index - index),
    )


def _collect_events_to_render(
    concatenated: ConcatenatedResults, merged_events: Sequence[MergedEvent]
) -> dict[int, Event]:
    """Return each event by its first row's number, with the box of its strongest segment."""
    file_indices = {result: index for index, result in enumerate(concatenated.results)}
    events = {}
    for merged_event in merged_events:
        segments = [
            concatenated.to_common_axis(segment.event, file_indices[segment.result])
            for segment in merged_event.segments
            if segment.result in file_indices
        ]
        events[merged_event.segments[0].event_number] = replace(
            max(segments, key=lambda segment: segment.peak_score),
            start_frame=segments[0].start_frame,
            start_s=segments[0].start_s,
            end_frame=segments[-1].end_frame,
            end_s=segments[-1].end_s,
        )
    return events


def _render_result(
    results: list[Result], index: int, events: dict[int, Event], overlay: bool, threads: int
) -> list[Result]:
    """Render the media of `results[index]`. The other results are its adjacent files."""
    result = results[index]
    with result.open_transaction() as transaction:
        manifest = result.manifest
        if transaction.manifest != manifest:  # a concurrent run has changed it, and will render it
            return [replace(result, manifest=transaction.manifest or manifest)]
        outdated_names = _select_outdated_files(manifest)
        retained_names = transaction.find_intact_files() - outdated_names
        try:
            # Outdated media are deleted only if the source exists, even if none replace them.
            clip = find_source_clip(manifest)
        except StaleResultError as error:
            if not outdated_names:
                raise
            warning = f"{error}, so its images and videos still show the previous events"
            return [replace(result, render_warning=warning)]
        with (
            wrap_errors(f"cannot write to {transaction.directory}"),
            ConcatenatedResults(results, index) as concatenated,
        ):
            ranges = {}
            if manifest.is_image_set:
                threshold = manifest.rules.threshold
                write_contact_sheet(
                    transaction.staging_directory / CONTACT_SHEET,
                    result.image_directory,
                    result.stills,
                    threshold,
                )
            else:
                overlay = overlay and OVERLAY not in retained_names
                ranges = _render_videos(
                    transaction, concatenated, result, clip, events, overlay, threads
                )
        manifest = replace(
            manifest,
            has_outdated_media=False,
            event_video_ranges_s=manifest.event_video_ranges_s | ranges,
        )
        return [replace(result, manifest=transaction.commit(manifest, retained_names))]


def _render_videos(
    transaction: ResultTransaction,
    concatenated: ConcatenatedResults,
    result: Result,
    clip: Clip,
    events: dict[int, Event],
    overlay: bool,
    threads: int,
) -> dict[str, tuple[float, float]]:
    """Stage the videos of `events` and the overlay, and return each event video's time range."""
    all_events = [events.get(number, event) for number, event in enumerate(result.events, 1)]
    scores = concatenated.read_scores()
    all_ranges = compute_event_ranges(all_events, scores, result.manifest.rules.padding)
    event_ranges = [all_ranges[number - 1] for number in events]
    if exports := event_ranges + [get_overlay_range(result.scores, result.manifest)] * overlay:
        transaction.check_writable(*(export.name for export in exports))
        # A long event's box frame may be later than the end of its video.
        box_indices = scores.frame[:-1].searchsorted([event.box_frame for event in events.values()])
        box_ranges = [ClipExportRange("", time, time) for time in scores.time_s[box_indices]]
        frames = _read_frames(concatenated, {result: clip}, exports + box_ranges, threads)
        renderer = VideoRenderer(scores, concatenated, all_events, result.manifest)
        renderer.render(frames, exports, transaction.staging_directory, threads)
    return {name: (round(start_s, 4), round(end_s, 4)) for name, start_s, end_s in event_ranges}


def _read_frames(
    concatenated: ConcatenatedResults,
    verified_clips: dict[Result, Clip],
    ranges: Sequence[ClipExportRange],
    threads: int,
) -> Iterator[Frame]:
    """Yield the frames in `ranges` on the common axis. `verified_clips` are not hashed again."""
    for result, offset_s in zip(concatenated.results, concatenated.time_offsets, strict=True):
        manifest = result.manifest
        file_ranges = sorted(
            (start_s - offset_s, end_s - offset_s)
            for _, start_s, end_s in ranges
            if end_s >= offset_s - 1e-3
        )
        try:
            clip = verified_clips.get(result) or find_source_clip(manifest)
        except StaleResultError:
            continue
        with clip.open(manifest.fps or DEFAULT_FPS, threads) as reader:
            for frame in read_frames_in_ranges(reader, file_ranges, manifest.is_seekable):
                frame.time += offset_s
                yield frame
