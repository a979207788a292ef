"""Settings dataclasses, from whose fields validation, CLI options and docs are derived."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any

from vadcli.errors import UsageError

DEFAULT_MODEL = "models/model.safetensors"
DEFAULT_RESULTS = "results"
DEFAULT_DEVICE = "auto"
DEFAULT_SEED = 0
DEFAULT_FPS = 10.0
DEFAULT_EVENTS_PER_DAY = 10.0
DEFAULT_THRESHOLD = 1.0
"""Scores are calibrated so that normal video is near 0 and the threshold is 1."""


def declare_setting(
    default: Any,
    help: str,
    min_value: float = 0,
    max_value: float = math.inf,
    choices: tuple[str, ...] = (),
) -> Any:
    return field(
        default=default,
        metadata={"help": help, "low": min_value, "high": max_value, "choices": choices},
    )


def format_option_name(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for setting in fields(self):
            value, constraints = getattr(self, setting.name), setting.metadata
            if constraints["choices"] and value not in constraints["choices"]:
                allowed = "one of " + ", ".join(constraints["choices"])
            elif isinstance(value, int | float) and not (
                math.isfinite(value) and constraints["low"] <= value <= constraints["high"]
            ):
                allowed = f"at least {constraints['low']:g}"
                allowed += (
                    f" and at most {constraints['high']:g}"
                    if constraints["high"] < math.inf
                    else ""
                )
            else:
                continue
            raise UsageError(f"{format_option_name(setting.name)} must be {allowed}, not {value}")


@dataclass(frozen=True)
class EventRules(Settings):
    """Parameters that turn scores into events. Changing them needs no rescoring."""

    threshold: float = declare_setting(
        DEFAULT_THRESHOLD,
        "Minimum score of an anomalous frame. 0.8 flags more, 1.2 less.",
        min_value=0.05,
        max_value=100,
    )
    min_length: float = declare_setting(0.4, "Minimum duration of an event, in seconds.")
    merge_gap: float = declare_setting(2.0, "Merge events that are closer than this, in seconds.")
    padding: float = declare_setting(2.0, "Seconds shown before and after an event.", max_value=60)


def validate_rule_overrides(*values: float | None) -> dict[str, float]:
    """Validate `values`, in the field order of `EventRules`; return those not None by name."""
    names = (setting.name for setting in fields(EventRules))
    overrides = {
        name: value for name, value in zip(names, values, strict=True) if value is not None
    }
    EventRules(**overrides)
    return overrides


def check_fps(fps: float | None) -> None:
    if fps is not None and not 1e-4 <= fps <= 1000:
        raise UsageError(f"--fps must be between 0.0001 and 1000, not {fps}")


def parse_zone(zone: str) -> tuple[int, int, int, int] | str:
    """Parse X,Y,WIDTH,HEIGHT. Non-numeric text is returned unchanged, as the path of a mask."""
    if not re.fullmatch(r"[-\d\s,.]+", zone):
        return zone
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*){3}", zone):
        raise UsageError(f"{zone} is not X,Y,WIDTH,HEIGHT in integer pixels")
    x, y, width, height = map(int, zone.split(","))
    return x, y, width, height


def check_events_per_day(events_per_day: float | None) -> None:
    if events_per_day is not None and not 0 < events_per_day <= 10_000:
        raise UsageError(f"--events-per-day must be in (0, 10000], not {events_per_day:g}")
