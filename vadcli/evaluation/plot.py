"""Plot the ROC curve beside the concatenated scores of all clips."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vadcli.evaluation.matching import LabeledClip
from vadcli.evaluation.summary import Evaluation
from vadcli.files import SIGNATURE, check_signature, replace_file_atomically

_MAX_POINT_COUNT = 3000
_MAX_TICK_COUNT = 40


def write_plot(path: Path, evaluation: Evaluation, clips: Sequence[LabeledClip]) -> None:
    check_signature(path)
    figure = Figure((14 if clips else 4.5, 4.5), layout="constrained")
    grid = figure.add_gridspec(1, 3 if clips else 1)
    _draw_roc(figure.add_subplot(grid[0]), evaluation)
    if clips:
        _draw_timeline(figure.add_subplot(grid[1:]), clips, evaluation.threshold)
    with replace_file_atomically(path) as temporary_path:
        figure.savefig(temporary_path, metadata={"Software": SIGNATURE})


def _draw_roc(axes: Axes, evaluation: Evaluation) -> None:
    axes.set(xlabel="False alarm rate", ylabel="Hit rate", xlim=(-0.01, 1), ylim=(0, 1.01))
    if not (roc := evaluation.curve):
        axes.set_title("No ROC: the labels have one class")
        return
    axes.set_title(f"AUC {roc.auc:.3f}, EER {roc.eer:.1%}")
    axes.plot([0, 1], [1, 0], ":", color="0.7")
    axes.plot(*roc)
    operating_point = evaluation.false_alarm_rate or 0, evaluation.hit_rate or 0
    axes.plot(*operating_point, "o", color="tab:red", label="threshold")
    axes.legend(loc="lower right")


def _draw_timeline(axes: Axes, clips: Sequence[LabeledClip], threshold: float) -> None:
    scores = np.concatenate([clip.result.scores.score for clip in clips])
    ground_truth = np.concatenate([clip.ground_truth for clip in clips])
    bin_starts = np.arange(0, len(scores), len(scores) // _MAX_POINT_COUNT + 1)
    y_max = 1.15 * max(scores.max(), threshold)
    label_heights = y_max * np.maximum.reduceat(ground_truth, bin_starts)
    axes.fill_between(
        bin_starts, label_heights, step="mid", color="#f9d9d5", lw=0, label="labeled anomalous"
    )
    axes.plot(bin_starts, np.maximum.reduceat(scores, bin_starts), lw=1, label="score")
    axes.axhline(threshold, color="tab:red", ls="--", lw=1, label="threshold")
    axes.set(
        xlim=(0, len(scores)), ylim=(0, y_max), ylabel="Score", xlabel="Frames, clips concatenated"
    )
    if len(clips) <= _MAX_TICK_COUNT:
        clip_starts = np.cumsum([0] + [len(clip.ground_truth) for clip in clips[:-1]])
        names = [clip.result.clip[-20:].encode("ascii", "replace").decode() for clip in clips]
        axes.set_xticks(clip_starts, names, rotation=45, ha="right", parse_math=False)
        axes.grid(axis="x", color="0.6")
    axes.legend(loc="upper center", ncols=3)
