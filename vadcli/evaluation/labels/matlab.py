"""Read UCSD's .m script and the .mat files of several datasets. Frame numbers are one-based."""

import re
import zlib
from pathlib import Path

import numpy as np

from vadcli.errors import VadError, wrap_errors
from vadcli.evaluation.labels.label import Label, NotLabelsError
from vadcli.evaluation.labels.table import read_text


def read_matlab_script(path: Path) -> list[Label]:
    """Extract the ranges with regular expressions. The script is never executed."""
    labels = []
    text = re.sub(r"%.*|\.\.\.", "", read_text(path))
    for statement in re.findall(r"gt_frame\s*=\s*([^;]*)", text):
        ranges = []
        for token in re.findall(r"[^\s,\[\]]+", re.sub(r"\s*:\s*", ":", statement)):
            if not (match := re.fullmatch(r"(\d{1,12})(?::(\d{1,12}))?", token)):
                raise VadError(f"{path}: {token!r} is not a range such as 61:180")
            ranges.append((int(match[1]), int(match[2] or match[1])))
        labels.append(_convert_one_based_ranges(path, ranges))
    if not labels:
        raise NotLabelsError(
            f"{path}: has no line such as TestVideoFile{{end+1}}.gt_frame = [61:180];"
        )
    return labels


def read_mat(path: Path) -> list[Label]:
    """Read `gt`, a (2, n) array of starts and ends per clip, or `volLabel`, one clip's masks."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    error_types = (ValueError, TypeError, IndexError, NotImplementedError, MatReadError, zlib.error)
    with wrap_errors(f"{path}: cannot be read as MATLAB labels", *error_types):
        variables = loadmat(path, variable_names=("gt", "volLabel"))
        if "volLabel" in variables:
            masks = variables["volLabel"].ravel()
            return [Label.from_masks(path, len(masks), lambda frame: masks[frame] > 0)]
        if "gt" in variables and variables["gt"].dtype == object:
            clips = (np.reshape(cell, (2, -1)).T.astype(int) for cell in variables["gt"].ravel())
            return [_convert_one_based_ranges(path, ranges.tolist()) for ranges in clips]
    raise NotLabelsError(f"{path}: contains neither the cell array gt nor volLabel")


def _convert_one_based_ranges(path: Path, ranges: list[tuple[int, int]]) -> Label:
    for first, last in ranges:
        if not 1 <= first <= last:
            raise VadError(f"{path}: {first}:{last} is not a one-based frame range")
    return Label(path, frame_ranges=[(first - 1, last - 1) for first, last in ranges])
