"""Write the review page and its table for stored results."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from vadcli.api.error_collector import ErrorCollector
from vadcli.api.recut import render_event_videos
from vadcli.api.tabulate import find_source_clip
from vadcli.errors import StaleResultError, VadError, wrap_unexpected_errors
from vadcli.evaluation.annotation_matching import MatchedAnnotations, match_annotations
from vadcli.evaluation.annotations import REVIEW_FILE_NAME, read_annotations, write_annotations
from vadcli.evaluation.matching import match_labels
from vadcli.events.tracks import Event
from vadcli.files import StrPath, check_signature, check_writable
from vadcli.progress import track_progress
from vadcli.rendering.videos import VideoRenderer, read_frames_in_ranges
from vadcli.report.content import Report, build_page_content
from vadcli.report.curves import DownsampledScores, choose_bin_counts, read_downsampled_scores
from vadcli.report.media import MediaDirectory
from vadcli.report.near_misses import MIN_ENTRY_COUNT, find_near_misses
from vadcli.report.page import write_page
from vadcli.report.persistence import find_open_events, get_head_segments
from vadcli.report.ranking import rank_entries
from vadcli.report.selection import (
    TimeWindows,
    compute_time_windows,
    is_result_excluded,
    overlaps_windows,
)
from vadcli.report.table import check_table_replaceable, write_table
from vadcli.report.timelines import Timelines, compute_timeline_offsets
from vadcli.results.clip_ranges import ClipExportRange
from vadcli.results.concatenation import ConcatenatedResults
from vadcli.results.manifest import CONTACT_SHEET
from vadcli.results.recordings import MergedEvent, find_recording_gaps, merge_event_segments
from vadcli.results.result import Result, load_results
from vadcli.settings import DEFAULT_FPS, DEFAULT_RESULTS
from vadcli.text import format_clock_time, format_count
from vadcli.video.selection import TimeBound, TimeRange

log = logging.getLogger(__name__)


def write_report(
    results: StrPath = DEFAULT_RESULTS,
    gt: StrPath | None = None,
    *,
    verdicts: StrPath | None = None,
    since: TimeBound = None,
    until: TimeBound = None,
    exclude: Sequence[str] = (),
) -> Path:
    """Write report.html and report.csv into `results`, and return the path of the page.

    The page shows the labels at `gt` and the verdicts of review.csv in `results`, into which the
    CSV file `verdicts` is merged. `since`, `until` and the globs in `exclude` select the video.
    Damaged results are skipped, and `IncompleteError` is raised after the page is written.
    """
    root, errors, time_range = Path(results), ErrorCollector(), TimeRange.parse(since, until)
    page_path, table_path, review_path = (
        root / "report.html",
        root / "report.csv",
        root / REVIEW_FILE_NAME,
    )
    all_results = _load_video_results(root, errors)
    check_writable(root)
    check_signature(page_path)
    check_table_replaceable(table_path)
    annotations = read_annotations(review_path) if review_path.exists() else []
    annotations += read_annotations(Path(verdicts)) if verdicts else []

    globs = [exclude] if isinstance(exclude, str) else exclude
    all_results = list(
        _read_results(all_results, lambda result: (result.duration_s, result.events), errors)
    )
    included = [result for result in all_results if not is_result_excluded(result, globs)]
    windows = compute_time_windows(included, time_range)
    if is_selection_empty := bool(all_results and not windows):
        _check_recordings_stopped(root, included, time_range)
    rendered, curves, windows = _prepare_displayed_results(included, windows, errors)
    errors.raise_if_empty(curves or is_selection_empty)
    all_results = list({result.folder: result for result in (*all_results, *rendered)}.values())

    offsets = compute_timeline_offsets(curves)
    events = [event for event in merge_event_segments(rendered) if overlaps_windows(event, windows)]
    near_misses = find_near_misses(MIN_ENTRY_COUNT - len(events), windows, curves, offsets)
    annotatable_events = _collect_annotatable_events(all_results, near_misses)
    matched = match_annotations(annotations, annotatable_events)
    selected_ids = None
    if globs or time_range != TimeRange():
        selected_ids = {video_id for result in curves for video_id in result.manifest.video_ids}
    labels = match_labels(gt, list(curves)) if gt else None
    if verdicts:
        write_annotations(review_path, matched.active)

    media_directory = MediaDirectory(root, _render_event)
    entries = {
        entry: media_directory.add_media(entry.merged_event.segments[0])
        for entry in rank_entries(events, near_misses, offsets)
    }
    report = Report(
        root=root,
        storage_id=media_directory.get_or_create_storage_id(),
        entries=entries,
        open_event_ids=find_open_events(events, all_results),
        curves=curves,
        timeline_offsets=offsets,
        timelines=_build_timelines(root, all_results, included, offsets, curves, time_range),
        annotatable_events=annotatable_events,
        annotations=matched.active,
        selected_video_ids=selected_ids,
        labels=labels,
        damaged_result_count=len(errors),
    )
    write_page(page_path, build_page_content(report))
    write_table(table_path, entries, matched)
    media_directory.delete_unused_media()
    _log_annotation_counts(matched, selected_ids, review_path)
    return errors.raise_if_failed(page_path)


def _load_video_results(root: Path, errors: ErrorCollector) -> list[Result]:
    results = load_results(root, errors)
    errors.raise_if_empty(results)
    if not (video_results := [result for result in results if not result.manifest.is_image_set]):
        raise VadError(
            f"{root}: the report needs results of video; "
            f"for stills, see {results[0].folder / CONTACT_SHEET}"
        )
    return video_results


def _check_recordings_stopped(root: Path, results: Sequence[Result], time_range: TimeRange) -> None:
    """Allow an empty selection only if every recording ended before `time_range.since`.

    That case needs a new page, or the previous one would be mistaken for the current state.
    """
    end_times = [
        end for result in results if (end := result.manifest.get_clock_time(result.duration_s))
    ]
    now, since = datetime.now().astimezone(), time_range.since
    if not (end_times and isinstance(since, datetime) and max(end_times) <= since < now):
        raise VadError(f"{root}: no result matches --since, --until and --exclude")
    log.warning(
        "nothing was scored in the selected time range: the video ends at %s",
        format_clock_time(max(end_times)),
    )


def _read_results[T](
    results: Iterable[Result], read: Callable[[Result], T], errors: ErrorCollector
) -> dict[Result, T]:
    """Call `read` on each result. One that fails is omitted, and its error added to `errors`."""
    values = {}
    for result in track_progress(results, "Reading", "clip"):
        try:
            with wrap_unexpected_errors(result.folder):
                values[result] = read(result)
        except VadError as error:
            errors.append(error)
    return values


def _prepare_displayed_results(
    results: Sequence[Result], windows: TimeWindows, errors: ErrorCollector
) -> tuple[list[Result], dict[Result, DownsampledScores], TimeWindows]:
    """Render the event videos of the results in `windows` and of those their events extend into.

    Returns the updated results, and the score curves and `windows` keyed by them. The files that
    only continue a persistent event outside `windows` get no curve.
    """
    events = [event for event in merge_event_segments(results) if overlaps_windows(event, windows)]
    displayed = {segment.result for event in events for segment in get_head_segments(event)}
    displayed.update(windows)
    hidden = {segment.result for event in events for segment in event.segments} - displayed
    bin_counts = choose_bin_counts([result for result in results if result in displayed])
    curves = _read_results(
        bin_counts, lambda result: read_downsampled_scores(result, bin_counts[result]), errors
    )
    readable = [result for result in results if result in curves or result in hidden]
    updated = dict(zip(readable, render_event_videos(readable), strict=True))
    return (
        list(updated.values()),
        {new: curves[old] for old, new in updated.items() if old in curves},
        {new: windows[old] for old, new in updated.items() if old in windows},
    )


def _collect_annotatable_events(
    results: Sequence[Result], near_misses: Iterable[MergedEvent]
) -> Mapping[Result, list[Event]]:
    events = {result: list(result.events) for result in results}
    for merged_event in merge_event_segments(results):
        for result, _, event in merged_event.segments[len(get_head_segments(merged_event)) :]:
            events[result].remove(event)
    for result, _, event in (near_miss.segments[0] for near_miss in near_misses):
        events[result].append(event)
    return events


def _build_timelines(
    root: Path,
    all_results: Sequence[Result],
    included: Sequence[Result],
    offsets: Mapping[Result, float],
    curves: Mapping[Result, DownsampledScores],
    time_range: TimeRange,
) -> Timelines:
    excluded_cameras = {result.camera for result in all_results}
    excluded_cameras -= {result.camera for result in included}
    gaps = [
        gap for gap in find_recording_gaps(root, all_results) if gap.camera not in excluded_cameras
    ]
    cameras = {result.camera for result in included if result.manifest.start_time}
    cameras |= {gap.camera for gap in gaps if gap.start or gap.end}
    gaps_by_result = {result: curve.gaps for result, curve in curves.items()}
    return Timelines(offsets, gaps, gaps_by_result, cameras, time_range)


def _render_event(
    result: Result, event: Event, export: ClipExportRange, output_directory: Path
) -> bool:
    manifest = result.manifest
    try:
        clip = find_source_clip(manifest)
    except StaleResultError:
        return False  # The page reports it. A live camera retains little video without events.
    try:
        with (
            wrap_unexpected_errors(clip.path),
            ConcatenatedResults([result]) as maps,
            clip.open(manifest.fps or DEFAULT_FPS, 0) as reader,
        ):
            time_ranges = [(export.start_s, export.end_s)]
            frames = read_frames_in_ranges(reader, time_ranges, manifest.is_seekable)
            renderer = VideoRenderer(result.scores, maps, [event], manifest)
            renderer.render(frames, [export], output_directory, 0)
    except VadError as error:
        log.warning("%s", error)
        return False
    return True


def _log_annotation_counts(
    matched: MatchedAnnotations, selected_ids: set[str] | None, review_path: Path
) -> None:
    with_verdict = {annotation for annotation in matched.active if annotation.verdict}
    matched_count = len(with_verdict.difference(matched.unmatched))
    unmatched = [
        annotation
        for annotation in with_verdict.intersection(matched.unmatched)
        if selected_ids is None or not annotation.video_id or annotation.video_id in selected_ids
    ]
    if total_count := matched_count + len(unmatched):
        log.info(
            "Matched %s of %s in %s.", matched_count, format_count(total_count, "mark"), review_path
        )
    if unmatched:
        real_count = sum(annotation.verdict == "real" for annotation in unmatched)
        # Training on verdicts is meant to remove false alarms, so only a real event is a warning.
        log.log(
            logging.WARNING if real_count else logging.INFO,
            "%s matched no current event: %d false, %d real. No mark is deleted.",
            format_count(len(unmatched), "mark"),
            len(unmatched) - real_count,
            real_count,
        )
