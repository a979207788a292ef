"""The state that a pipeline stage carries from one batch to the next."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vadcli.arrays import Array

type State = dict[str, Any]
"""Arrays and numbers by name, and nothing else, so that it can be saved without pickling."""

TIME_TOLERANCE_S = 1e-3


def gather_history(
    state: State, name: str, times: Array, values: Array, lags_s: Sequence[float] | Array
) -> Array:
    """Return (lags, n, ...): for each of the n `times`, the row of `values` from `lags_s` earlier.

    Rows of earlier batches are kept in `state`. A lag that reaches before the first row is
    reflected at it, so that a median is as robust at the start of a recording as later.
    """
    all_times = np.concatenate([state.get(f"{name}_times", times[:0]), times])
    all_values = np.concatenate([state.get(name, values[:0]), values])
    targets = all_times[0] + np.abs(times - np.reshape(lags_s, (-1, 1)) - all_times[0])
    indices = find_nearest(all_times, np.minimum(targets, times))
    first = max(int(all_times.searchsorted(times[-1] - max(lags_s))) - 1, 0)
    state[f"{name}_times"], state[name] = all_times[first:], all_values[first:].copy()
    history: Array = all_values[indices]
    return history


def find_nearest(sorted_times: Array, times: Array) -> Array:
    """Return the index of the nearest of `sorted_times` for each time; the earlier one in a tie."""
    midpoints = (sorted_times[1:] + sorted_times[:-1]) / 2
    indices: Array = midpoints.searchsorted(times - TIME_TOLERANCE_S)
    return indices


def fill_forward(state: State, name: str, is_present: Array, values: Array) -> Array:
    """Expand `values`, one row per true `is_present`, by repeating the latest row elsewhere."""
    previous = state.get(name, np.zeros(values.shape[1:], values.dtype))
    filled: Array = np.concatenate([previous[None], values])[is_present.cumsum()]
    state[name] = filled[-1].copy()
    return filled
