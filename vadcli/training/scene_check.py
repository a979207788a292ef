"""Find training video that shows another scene than the rest."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vadcli.errors import VadError
from vadcli.preprocessing.backgrounds import BackgroundModel, compute_bandpass, correlate_maps

_MIN_CORRELATION = 0.4
_MODEL = -1
"""The chunk index of the views that a model already has."""


def find_scene_mismatches(
    views: Sequence[tuple[int, BackgroundModel]], existing: BackgroundModel | None
) -> list[int]:
    """Return the chunks that do not show the `existing` scene, or else that of most `views`.

    Views belong to one scene if a chain of similar ones links them, as dusk links day and night.
    Edges are compared without their sign, which lamps can reverse. A much darker or brighter view
    is never a mismatch.
    """
    views = [(_MODEL, existing), *views] if existing else views
    owners = np.concatenate([np.full(len(view), index) for index, view in views])
    merged = BackgroundModel.concatenate([view for _, view in views])
    edges = compute_bandpass(np.sqrt(np.abs(merged.bandpass_maps)))
    is_linked = (correlate_maps(edges, edges) > _MIN_CORRELATION) | (owners[:, None] == owners)
    links = is_linked.astype(np.float32)
    for _ in range(len(links).bit_length()):
        links = np.sign(links @ links)
    is_main = links[0 if existing else links.sum(1).argmax()] > 0
    is_comparable = np.abs(np.log2(merged.gains / np.median(merged.gains[is_main]))) <= 1
    return sorted(set(owners[~is_main & is_comparable].tolist()))


def create_mismatch_error(paths: Sequence[Path], reference: object) -> VadError:
    names = ", ".join(map(str, paths[:3])) + " and others" * bool(paths[3:])
    return VadError(f"{names}: not from the same camera as {reference}; train one model per camera")
