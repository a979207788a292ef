"""Print summaries to standard output."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vadcli.errors import IncompleteError
from vadcli.settings import format_option_name
from vadcli.text import (
    escape_control_characters,
    format_clock_time,
    format_count,
    format_time_range,
)

if TYPE_CHECKING:
    from vadcli.results.recordings import MergedEvent
    from vadcli.results.result import Result

_MAX_LISTED_EVENTS, _MAX_LISTED_DIRECTORIES, _MAX_LISTED_CLIPS = 8, 3, 50


def print_lines(*lines: str) -> None:
    for line in lines:
        click.echo(escape_control_characters(line))


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def run_and_print[T](run: Callable[[], T], print_result: Callable[[T], None]) -> None:
    """Print the result of `run`, or its partial result if some inputs failed."""
    try:
        result = run()
    except IncompleteError as error:
        if error.done:
            print_result(error.done)
        raise
    print_result(result)


def print_results(results: Sequence["Result"], root: str) -> None:
    from vadcli.results.recordings import group_events_by_first_result

    events_by_result = group_events_by_first_result(results)
    is_abridged = len(results) > _MAX_LISTED_CLIPS
    for result in results:
        if result.manifest.is_image_set:
            _print_stills(result)
        elif not is_abridged or (result in events_by_result and not _is_unchanged(result)):
            _print_events(result, events_by_result.get(result, []))
        if len(results) <= _MAX_LISTED_DIRECTORIES:
            names = {re.sub("/.*", "/", name) for name in result.manifest.checksums} - {"maps.npz"}
            print_lines(f"  {result.folder}: {', '.join(sorted(names))}")
    if is_abridged and (unchanged_count := sum(map(_is_unchanged, results))):
        print_lines(f"{format_count(unchanged_count, 'clip')} already scored.")
    for changes, count in Counter(filter(None, map(_describe_changes, results))).items():
        print_lines(f"Changed in {format_count(count, 'result')}: {changes}.")
    if results[0].manifest.is_image_set:
        return
    event_count = sum(map(len, events_by_result.values()))
    purpose = "To update report.html" if Path(root, "report.html").exists() else "To review"
    print_lines(
        "",
        f"{format_count(event_count, 'event')} in {format_count(len(results), 'clip')}, "
        f"written to {root}. {purpose}: vad report {shlex.quote(root)}",
    )


def _is_unchanged(result: "Result") -> bool:
    return result.is_reused and not result.previous_manifest


def _print_events(result: "Result", events: list["MergedEvent"]) -> None:
    """Print the highest-scoring of `events`, which are those that start in this clip."""
    if events:
        summary = format_count(len(events), "event")
    else:
        summary = "no new events" if result.events else "no events"
    print_lines(f"{result.clip}: {summary}{' (already scored)' if _is_unchanged(result) else ''}")
    ranked_events = sorted(events, key=lambda event: -event.peak_segment.event.peak_score)
    listed_events = ranked_events[:_MAX_LISTED_EVENTS]
    for event in sorted(listed_events, key=lambda event: event.segments[0].event_number):
        first, peak_score = event.segments[0].event, event.peak_segment.event.peak_score
        clock_time = f"  {format_clock_time(first.start_time)}" if first.start_time else ""
        time_range = format_time_range(first.start_s, first.start_s + event.duration_s)
        print_lines(f"{clock_time}  {time_range}  score {peak_score:.2f}  {first.reason}")
    if omitted_count := len(events) - len(listed_events):
        print_lines(f"  and {omitted_count:,} with lower scores")


def _print_stills(result: "Result") -> None:
    stills, threshold = result.stills, result.manifest.rules.threshold
    anomalous = [still for still in stills if still.score >= threshold]
    total = format_count(len(stills), "image")
    print_lines(f"{result.clip}: {len(anomalous):,} of {total} anomalous")
    for still in sorted(anomalous, key=lambda still: -still.score)[:_MAX_LISTED_EVENTS]:
        print_lines(f"  score {still.score:.2f}  {still.file}")


def _describe_changes(result: "Result") -> str:
    """Return the options in which this run changed the result's settings."""
    current, previous = result.manifest, result.previous_manifest or result.manifest
    changes = [
        f"{format_option_name(name)} from {previous_value:g} to {value:g}"
        for name, value in vars(current.rules).items()
        if value != (previous_value := getattr(previous.rules, name))
    ]
    changes += [
        format_option_name(name)
        for name in ("watch", "ignore", "skip")
        if getattr(current.roi, name) != getattr(previous.roi, name)
    ]
    return ", ".join(changes)
