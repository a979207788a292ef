"""Evaluate stored results against labels."""

import logging
from dataclasses import replace
from pathlib import Path

from vadcli.api.error_collector import ErrorCollector
from vadcli.errors import VadError
from vadcli.evaluation.matching import match_labels
from vadcli.evaluation.plot import write_plot
from vadcli.evaluation.summary import Evaluation, summarize_images, summarize_video
from vadcli.files import StrPath
from vadcli.results.result import load_results
from vadcli.settings import DEFAULT_RESULTS
from vadcli.text import format_count

log = logging.getLogger(__name__)
_MAX_LOGGED_NAMES = 20


def evaluate(gt: StrPath, scores: StrPath = DEFAULT_RESULTS) -> Evaluation:
    """Compare the results in `scores` with the labels at `gt`, and write evaluation.png there.

    Results with a damaged manifest are skipped, and `IncompleteError` is raised at the end.
    """
    errors = ErrorCollector()
    results = load_results(scores, errors)
    errors.raise_if_empty(results)
    if results[0].manifest.is_image_set:
        evaluation, clips = summarize_images(Path(gt), results), []
    else:
        matched = match_labels(gt, results)
        evaluation, clips = summarize_video(matched), matched.clips
    _log_exclusions(evaluation)
    plot_path = Path(scores) / "evaluation.png"
    try:
        write_plot(plot_path, evaluation, clips)
    except VadError as error:  # The metrics are useful without the plot.
        log.warning("%s", error)
        return errors.raise_if_failed(evaluation)
    return errors.raise_if_failed(replace(evaluation, picture=plot_path))


def _log_exclusions(evaluation: Evaluation) -> None:
    for cause, names in evaluation.left_out.items():
        if names:
            log.warning("left out, %s: %s", cause.replace("_", " "), _format_names(names))
    if counts := evaluation.unscored_frames:
        log.warning(
            "left out, not scored: %s of %s",
            format_count(sum(counts.values()), "frame"),
            _format_names(list(counts)),
        )


def _format_names(names: list[str]) -> str:
    omitted_count = len(names[_MAX_LOGGED_NAMES:])
    suffix = f" and {omitted_count} more" if omitted_count else ""
    return ", ".join(names[:_MAX_LOGGED_NAMES]) + suffix
