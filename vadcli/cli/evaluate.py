"""vad eval"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from vadcli.cli import options
from vadcli.cli.printing import format_percent, print_lines, run_and_print
from vadcli.text import escape_control_characters, format_count, format_time_range, format_timecode

if TYPE_CHECKING:
    from vadcli.evaluation.summary import ErrorInterval, Evaluation

_MAX_LISTED_INTERVALS = 8


@click.command("eval")
@click.option(
    "--gt", required=True, type=options.PATH, help="A label file, or a directory of them."
)
@options.add_results_option("--scores", "The results to evaluate.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate(gt: str, scores: str, as_json: bool) -> None:
    """Measure results against labels: AUC, EER, hits and false alarms.

    AUC is the probability that an anomalous frame scores above a normal one: 1 is perfect, 0.5 is
    chance. EER is the error rate at the threshold where the miss and false alarm rates are equal:
    lower is better. Hits and false alarms are the fractions of anomalous and of normal frames that
    are flagged.

    \b
    Example:
      vad eval --gt labels/
    """
    import vadcli

    run_and_print(
        lambda: vadcli.evaluate(gt, scores), _print_json if as_json else _print_evaluation
    )


def _print_json(evaluation: "Evaluation") -> None:
    metrics = {name: value for name, value in asdict(evaluation).items() if name != "curve"}
    click.echo(json.dumps(metrics, default=str))


def _format_auc(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _print_intervals(label: str, intervals: Sequence["ErrorInterval"]) -> None:
    for interval in intervals[:_MAX_LISTED_INTERVALS]:
        print_lines(
            f"  {label}: {interval.clip} {format_time_range(interval.start_s, interval.end_s)}"
        )
    if omitted_count := len(intervals[_MAX_LISTED_INTERVALS:]):
        print_lines(f"  and {omitted_count:,} more; --json lists them all")


def _print_evaluation(evaluation: "Evaluation") -> None:
    unit = "image" if evaluation.stills else "frame"
    _print_clip_table(evaluation, unit)
    auc, eer = _format_auc(evaluation.frame_auc), format_percent(evaluation.frame_eer)
    print_lines(
        "",
        f"{unit.title()} AUC {auc}, EER {eer}, over {format_count(evaluation.frames, unit)}",
        f"At threshold {evaluation.threshold:g}: {format_percent(evaluation.hit_rate)} of "
        f"anomalous and {format_percent(evaluation.false_alarm_rate)} of normal {unit}s flagged",
    )
    if evaluation.labelled_events:
        delay_s = evaluation.mean_delay_s
        delay = "" if delay_s is None else f", after {delay_s:.1f} s on average"
        detected_count = evaluation.labelled_events - len(evaluation.missed)
        print_lines(f"Events: {detected_count} of {evaluation.labelled_events} found{delay}")
        _print_intervals("missed", evaluation.missed)
    if evaluation.normal_s:
        print_lines(
            f"False events: {evaluation.false_events} in {format_timecode(evaluation.normal_s, 0)} "
            f"of normal video, or {evaluation.false_events_per_hour:.1f} an hour"
        )
        _print_intervals("false", evaluation.unfounded)
    if evaluation.rbdc is not None:
        print_lines(
            f"Pixel AUC {_format_auc(evaluation.pixel_auc)}, "
            f"EER {format_percent(evaluation.pixel_eer)}; RBDC {_format_auc(evaluation.rbdc)}, "
            f"TBDC {_format_auc(evaluation.tbdc)} (tracks are masks linked by overlap)"
        )
    if evaluation.picture:
        print_lines(f"Wrote {evaluation.picture}")


def _print_clip_table(evaluation: "Evaluation", unit: str) -> None:
    width = max(len(escape_control_characters(name)) for name in ("clip", *evaluation.clips))
    format_row = f"{{:{width}}} {{:>9}} {{:>10}} {{:>7}} {{:>7}} {{:>7}} {{:>13}}".format
    print_lines(format_row("clip", f"{unit}s", "anomalous", "AUC", "EER", "hits", "false alarms"))
    for name, metrics in evaluation.clips.items():
        counts = metrics.frames, metrics.anomalous_frames
        rates = map(format_percent, (metrics.frame_eer, metrics.hit_rate, metrics.false_alarm_rate))
        auc = _format_auc(metrics.frame_auc)
        print_lines(format_row(escape_control_characters(name), *counts, auc, *rates))
    if any(metrics.frame_auc is None for metrics in evaluation.clips.values()):
        print_lines("(-: undefined, since the labels have one class)")
