"""Write a clip's CSV files from scored frames, and update stored ones to new settings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from vadcli.api.workers import Outcome
from vadcli.errors import StaleResultError, VadError, wrap_errors, wrap_unexpected_errors
from vadcli.events.anomaly_map import ScoredFrame
from vadcli.events.roi import RoiFilter
from vadcli.events.tracks import Event, Tracker, sort_events
from vadcli.results import tables
from vadcli.results.identity import assign_event_ids_and_times
from vadcli.results.joining import compute_join_signature, group_joinable_results, join_events
from vadcli.results.manifest import (
    EVENTS,
    JOIN_PENDING,
    JOINED_LIVE,
    MAPS,
    OVERLAY,
    SCORES,
    Manifest,
)
from vadcli.results.maps import MapWriter
from vadcli.results.recordings import group_into_recordings
from vadcli.results.result import Result
from vadcli.results.retained_media import stage_event_media
from vadcli.video.clips import Clip, find_clips


def write_tables(
    directory: Path, rows: Iterable[ScoredFrame], manifest: Manifest, *, all_scored: bool = False
) -> Manifest:
    """Write scores.csv and this file's unjoined events.csv, and return the updated manifest.

    Unscored frames are omitted; see `tables.write_scores` for `all_scored`.
    """
    tracker, events = Tracker(manifest.rules, manifest.anomaly_types, manifest.size), list[Event]()

    def track_rows() -> Iterator[ScoredFrame]:
        for row in rows:
            # Stored results lack unscored frames, and must give the same events.
            if all_scored or row.anomaly_map:
                events.extend(map(tracker.build_event, tracker.add(row)))
                yield row

    try:
        active_range = tables.write_scores(
            directory / SCORES, track_rows(), manifest.rules.threshold, all_scored=True
        )
    except tables.NoScoredFramesError as error:
        raise VadError(f"{manifest.source}: {error}") from error
    events.extend(map(tracker.build_event, tracker.finish()))
    tables.write_events(
        directory / EVENTS, manifest.clip, assign_event_ids_and_times(sort_events(events), manifest)
    )
    return replace(
        manifest, active_range_s=active_range, join_signature="", event_video_ranges_s={}
    )


def select_rendered_files(names: Iterable[str]) -> set[str]:
    """Return the images and videos in `names`, which cannot be made without the source."""
    return set(names) - {SCORES, EVENTS, MAPS}


def rewrite_tables(result: Result, changes: dict[str, Any], _threads: int = 1) -> list[Result]:
    """Apply `changes` to a stored result's manifest and CSV files, without scoring again.

    Media rendered under other rules or zones are retained until they are rendered again.
    """
    with result.open_transaction() as transaction:
        old_manifest = transaction.manifest or result.manifest
        old_result = Result(transaction.directory, old_manifest)
        retained_names = transaction.find_intact_files()
        manifest = replace(old_manifest, **changes)
        rules, roi = manifest.rules, manifest.roi
        has_new_settings = (rules, roi) != (old_manifest.rules, old_manifest.roi)
        if manifest.is_image_set:
            tables.write_stills(
                transaction.staging_directory / SCORES, old_result.stills, rules.threshold
            )
        elif has_new_settings or EVENTS not in retained_names:
            rows = old_result.iterate_rows(rules.threshold, roi)
            manifest = write_tables(transaction.staging_directory, rows, manifest, all_scored=True)
            if has_new_settings or old_manifest.join_signature:
                retained_names -= stage_event_media(
                    old_result, retained_names, transaction.staging_directory
                )
            else:
                manifest = replace(manifest, event_video_ranges_s=old_manifest.event_video_ranges_s)
        if has_new_settings:
            has_media = bool(select_rendered_files(old_manifest.checksums))
            manifest = replace(manifest, has_outdated_media=has_media)
        manifest = transaction.commit(manifest, retained_names)
    previous_manifest = old_manifest if has_new_settings else None
    return [replace(result, manifest=manifest, is_reused=True, previous_manifest=previous_manifest)]


def replace_tail(result: Result, tail: Sequence[ScoredFrame], lookahead_s: float) -> Result:
    """Replace a stored result's last maps and scores with the unfiltered frames `tail`.

    Its events and media remain until `join_results` finds that the events have changed.
    """
    with result.open_transaction() as transaction:
        manifest, planned = transaction.manifest or result.manifest, result.manifest
        result = replace(result, manifest=manifest, is_reused=True)
        if manifest.checksums.get(MAPS) != planned.checksums.get(MAPS):
            return result  # a concurrent run has replaced the scores
        retained_names = transaction.find_intact_files()
        if tail := [row for row in tail if row.frame >= result.scores.frame[0]]:
            roi_filter = RoiFilter(manifest.roi, manifest.anomaly_types)
            head_count = result.scores.frame.searchsorted(tail[0].frame)
            columns = (column[:head_count].tolist() for column in result.scores)
            with result.maps() as maps, MapWriter(transaction.staging_directory / MAPS) as writer:
                head = (
                    ScoredFrame(frame, time, score, maps.get_map(frame))
                    for frame, time, score in zip(*columns, strict=True)
                )
                # The scores in scores.csv are already filtered, but the stored maps are not.
                filtered_head = (
                    row._replace(anomaly_map=row.anomaly_map and roi_filter(row.anomaly_map))
                    for row in writer.store_rows(head)
                )
                rows = chain(filtered_head, map(roi_filter.filter_row, writer.store_rows(tail)))
                active_range = write_tables(
                    transaction.staging_directory, rows, manifest
                ).active_range_s
            if EVENTS in retained_names:
                (transaction.staging_directory / EVENTS).unlink()
            manifest = replace(manifest, active_range_s=active_range, join_signature=JOIN_PENDING)
        manifest = transaction.commit(replace(manifest, lookahead_s=lookahead_s), retained_names)
    return replace(result, manifest=manifest)


def join_results(results: Iterable[Result]) -> Iterator[Outcome]:
    """Join the events that cross file boundaries, and yield the results that this changes."""
    for recording in group_into_recordings(results):
        for group in group_joinable_results(recording):
            signature = compute_join_signature(group)
            if all(result.manifest.join_signature in (signature, JOINED_LIVE) for result in group):
                continue
            # Earlier files may have been deleted, or left out by the caller.
            resume = group[0] is recording[0] and bool(group[0].manifest.continued_file)
            try:
                with wrap_unexpected_errors(group[0].folder):
                    for result, events in zip(group, join_events(group, resume), strict=True):
                        yield _store_joined_events(result, events, signature)
            except VadError as error:
                yield error


def _store_joined_events(result: Result, events: list[Event], signature: str) -> Result:
    result = replace(result)  # the copy's cached scores are released on return
    with result.open_transaction() as transaction:
        manifest = transaction.manifest or result.manifest
        retained_names = transaction.find_intact_files()
        if manifest.checksums.get(SCORES) != result.manifest.checksums.get(SCORES):
            return result  # a concurrent run has replaced the scores, and will join them
        if events != result.events or EVENTS not in retained_names:
            retained_names -= stage_event_media(
                result, retained_names, transaction.staging_directory
            )
            tables.write_events(transaction.staging_directory / EVENTS, manifest.clip, events)
            manifest = replace(manifest, event_video_ranges_s={})
            if manifest.join_signature == JOIN_PENDING and OVERLAY in retained_names:
                manifest = replace(manifest, has_outdated_media=True)
        manifest = transaction.commit(replace(manifest, join_signature=signature), retained_names)
        return replace(result, manifest=manifest)


def find_source_clip(manifest: Manifest) -> Clip:
    """Return a result's source. Raises StaleError if it is missing or has other content."""
    if not manifest.fingerprint.file_count:
        raise StaleResultError(
            f"{manifest.clip}: had no event when it was watched, so no video is kept"
        )
    with wrap_errors(manifest.source, error_class=StaleResultError):
        for clip in find_clips([manifest.source], manifest.is_image_set)[0]:
            if str(clip.absolute_path) == manifest.source and manifest.matches_clip(clip):
                return clip
    raise StaleResultError(f"{manifest.source}: moved or changed since it was scored")
