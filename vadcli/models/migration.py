"""Convert the tensors and header of a model in format 1 or 2 to format 3."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vadcli.arrays import Array, Size
from vadcli.detectors.appearance_model import compute_confidence, compute_position_scales
from vadcli.events.roi import convert_mask_to_boxes
from vadcli.models.tensor_names import (
    add_prefix,
    rename_input_spec_fields,
    rename_network_tensors,
    select_by_prefix,
)
from vadcli.settings import DEFAULT_EVENTS_PER_DAY

type Tensors = dict[str, Array]
type Json = dict[str, Any]

_FORMAT_1_TENSORS = {
    "scene.views": "backgrounds.views",
    "scene.gains": "backgrounds.gains",
    "scene.sharpness": "backgrounds.sharpness",
    "scene.hidden": "camera.hidden",
    "scene.restless": "camera.restless",
    "scene.wrong_way": "traffic.wrong_way",
}
_FORMAT_2_TENSORS = {
    "appearance.vectors": "appearance.embeddings",
    "appearance.outliers": "appearance.is_outlier",
    "appearance.lasting": "appearance.held_out_distances",
    "appearance.lasting_of": "appearance.image_count",
    "appearance.pictures": "appearance.reference_jpegs",
    "appearance.picture_ends": "appearance.reference_ends",
    "appearance.picture_vectors": "appearance.reference_embeddings",
    "camera.hidden": "camera.hidden_fraction",
    "camera.restless": "camera.has_noise",
    "traffic.roaming": "traffic.visited",
    "traffic.wrong_way": "traffic.is_against_flow",
}
_FORMAT_2_STATISTICS = ("notable", "usual", "saw_gray", "variation")
"""Tensors that summarized the memory bank for the scorer of format 2."""
_UNIT_CALIBRATION = {"ordinary": 0, "alarming": 1}
_SHORT_VIDEO_DISTANCE_RATIO, _LONG_VIDEO_DISTANCE_RATIO = 1.5, 1.15
"""By how much distances exceed those of format 2, which for short video searched the neighboring
positions too, and for long video gave less weight to the duration of an object."""


def migrate_model(version: int, tensors: Tensors, header: Json) -> tuple[Tensors, Json]:
    if version == 1:
        tensors, header = _convert_format_1_to_2(tensors, header)
    if version <= 2:
        convert = _convert_image_model if header["stills"] else _convert_video_model
        tensors, header = convert(tensors, header)
    return tensors, header


def _convert_format_1_to_2(old: Tensors, header: Json) -> tuple[Tensors, Json]:
    if header["method"] == "rd-paper":
        header["settings"]["networks"] = "paper"
    if not header["camera"]:
        return old, header | {"stills": True}
    tensors = add_prefix("motion", select_by_prefix("network", old))
    tensors |= {new: old[name] for name, new in _FORMAT_1_TENSORS.items()}
    tensors["traffic.roaming"] = old["scene.roaming"] | old["scene.resting"]
    settings = {"method": header["method"], "options": header["settings"]}
    detectors = {
        "motion": {"settings": settings, "calibrations": {"motion": header["calibration"]}}
    }
    if is_default_method := header["method"] == "rd":
        for name, groups in (("traffic", ("place", "direction")), ("camera", ("view", "frozen"))):
            calibrations = dict.fromkeys(groups, _UNIT_CALIBRATION)
            detectors[name] = {"settings": {}, "calibrations": calibrations}
    size, watched = Size(*header["camera"]["source"]), old["watched"]
    boxes = [] if watched.all() else convert_mask_to_boxes(watched, size)
    return tensors, header | {
        "stills": False,
        "detectors": detectors,
        "focus": {"watch": boxes, "ignore": [], "skip": []},
        "history": {},
        "lacks_memory": is_default_method,
    }


def _convert_image_model(old: Tensors, header: Json) -> tuple[Tensors, Json]:
    weights = rename_network_tensors(header["method"], True, select_by_prefix("network", old))
    input_spec = rename_input_spec_fields(header["shape"])
    del input_spec["is_image_model"]
    return add_prefix("network", weights), {
        "type": "images",
        "threshold": header["threshold"],
        "method": {"name": header["method"], "settings": header["settings"]},
        "input": input_spec,
        "baseline_score": header["calibration"]["ordinary"],
        "threshold_score": header["calibration"]["alarming"],
        "classes": header["classes"],
    }


def _convert_video_model(old: Tensors, header: Json) -> tuple[Tensors, Json]:
    detectors, history, camera = header["detectors"], header["history"], header["camera"]
    tensors = {
        _FORMAT_2_TENSORS.get(name, name): values
        for name, values in old.items()
        if not name.startswith(("motion.", "history."))
        and name.removeprefix("appearance.") not in _FORMAT_2_STATISTICS
    }
    method = appearance = None
    if motion := detectors.get("motion"):
        method = {"name": motion["settings"]["method"], "settings": motion["settings"]["options"]}
        weights = rename_network_tensors(method["name"], False, select_by_prefix("motion", old))
        weights["baseline_score"] = np.array(float(motion["calibrations"]["motion"]["ordinary"]))
        tensors |= add_prefix("motion", weights)
    if "traffic" in detectors:
        tensors["traffic.is_against_flow"] = np.moveaxis(old["traffic.wrong_way"], -1, 0)
    if settings := detectors.get("appearance", {}).get("settings"):
        appearance = {name: settings[name] for name in ("width", "height")}
        appearance["center_weight"] = settings["own_weight"]
        _convert_appearance_tensors(tensors, history["seconds"])

    thresholds: dict[str, dict[str, float]] = {name: {} for name in detectors}
    min_thresholds, top_scores = {}, {}
    for name, detector in detectors.items():
        for old_group, calibration in detector["calibrations"].items():
            group = "stationary" if old_group == "stay" else old_group
            convert = _get_score_converter(old_group, detector["settings"], calibration)
            thresholds[name][group] = min_thresholds[group] = convert(calibration["alarming"])
            if floor := history.get("floors", {}).get(old_group):
                min_thresholds[group] = max(convert(floor[1]), 1e-3)
                peaks = old.get(f"history.{old_group}", np.zeros((0, 2))).copy()
                peaks[:, 0] = [convert(floor[0] + x * (floor[1] - floor[0])) for x in peaks[:, 0]]
                tensors[f"history.{group}"] = peaks
                top_scores[group] = peaks[:, 0].tolist()[:1]
    duration_s = history.get("seconds", 0)
    baselines = {group: 0.7 * value for group, value in thresholds.get("appearance", {}).items()}
    return tensors, {
        "type": "video",
        "threshold": header["threshold"],
        "camera": {"source_size": camera["source"], "fps": camera["fps"], "step_s": camera["step"]},
        "roi": {name: header["focus"][name] for name in ("watch", "ignore", "skip")},
        "method": method,
        "appearance": appearance,
        "thresholds": thresholds,
        "history": {
            "events_per_day": history.get("events_per_day", DEFAULT_EVENTS_PER_DAY),
            "duration_s": duration_s,
            "calibrated_s": duration_s,
            "discarded_s": history.get("remembered_from", 0),
            "min_thresholds": min_thresholds,
            "baselines": baselines,
            "top_scores": top_scores,
            "ancestors": history.get("ancestors", []),
            "learned_ranges": history.get("learned", []),
        },
        "needs_memory_bank": header["lacks_memory"],
    }


def _convert_appearance_tensors(tensors: Tensors, duration_s: float) -> None:
    import torch

    from vadcli.networks.memory_bank import select_shared_indices

    distances = tensors["appearance.held_out_distances"]
    embeddings = torch.from_numpy(tensors["appearance.embeddings"]).float()
    references = tensors["appearance.reference_embeddings"]
    arrays = {
        "confidence": np.array(confidence := compute_confidence(duration_s)),
        "position_scales": compute_position_scales(distances, confidence),
        "shared_indices": select_shared_indices(embeddings).numpy(),
        "reference_embeddings": references.reshape(len(references), *distances.shape[1:], -1),
    }
    tensors |= add_prefix("appearance", arrays)


def _get_score_converter(group: str, settings: Json, calibration: Json) -> Callable[[float], float]:
    """Return a function from a group's raw scores in format 2 to those of format 3."""
    match group:
        case "motion":
            return lambda score: float(score - calibration["ordinary"])
        case "stay" | "novel":
            ratio = _SHORT_VIDEO_DISTANCE_RATIO if settings["reach"] else _LONG_VIDEO_DISTANCE_RATIO
            return lambda score: math.exp(score) * ratio
        case "place":  # the visited cells of format 2 include a margin
            return lambda score: 2.0 * score
        case "direction":
            return lambda score: 1.6 * math.exp((score - 1) / 0.3)
        case "hour":
            return lambda score: 0.5 * math.pow(2.5, score - 1)
        case _:
            duration_s = settings.get("frozen_s" if group == "frozen" else "lasting_s", 2.4)
            return lambda score: duration_s * math.pow(4, score - 1)
