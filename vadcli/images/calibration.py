"""Map the raw scores of still images to the common scale: 0 is normal and 1 is the threshold."""

from dataclasses import dataclass

import numpy as np

from vadcli.arrays import Array

_QUANTILE = 0.995
"""The fraction of held-out scores under the threshold, before its margin."""
_MAX_MARGIN = 0.6


@dataclass(frozen=True)
class Calibration:
    baseline_score: float
    """The raw score of a typical normal image."""
    threshold_score: float

    def __call__(self, raw_scores: Array) -> Array:
        scale = self.threshold_score - self.baseline_score
        return np.asarray((raw_scores - self.baseline_score) / scale)


def calibrate_scores(held_out_scores: Array) -> Calibration:
    """Set the threshold above nearly all `held_out_scores` of normal images.

    The margin follows the rule of three: what n samples did not show may happen in 3 of n.
    """
    baseline = float(np.median(held_out_scores))
    excess = max(np.quantile(held_out_scores, _QUANTILE) - baseline, 1e-3 * (1 + abs(baseline)))
    margin = min(3 / len(held_out_scores), _MAX_MARGIN)
    return Calibration(baseline, baseline + float(excess) * (1 + margin))
