"""Event settings that the user has set for a camera, stored in the results directory.

For each setting, the user's latest change applies: an option of `vad events` or `vad score`
overrides the model's value, until a model with a different value is written after it.
"""

import json
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from vadcli.arrays import Box, Size
from vadcli.errors import UsageError, wrap_errors
from vadcli.events.roi import RoiConfig, Zone, validate_reasons
from vadcli.files import check_regular_file, replace_file_atomically
from vadcli.results.manifest import Manifest
from vadcli.results.store import acquire_lock, get_work_path
from vadcli.settings import EventRules, format_option_name

log = logging.getLogger(__name__)
SETTINGS_FILE = "settings.vad.json"
_RULE_NAMES = [rule.name for rule in fields(EventRules)]
_ZONE_NAMES = ["watch", "ignore"]
_VALUE_TYPES: dict[str, Any] = {
    **dict.fromkeys(_RULE_NAMES, float),
    **dict.fromkeys(_ZONE_NAMES, tuple[Box, ...]),
    "skip": tuple[str, ...],
}


@dataclass(frozen=True)
class EventSettings:
    """Everything that turns scores into events."""

    rules: EventRules
    roi: RoiConfig

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        return cls(manifest.rules, manifest.roi)

    def to_manifest_fields(self) -> dict[str, Any]:
        return {"rules": self.rules, "roi": self.roi}

    def get_value(self, name: str) -> Any:
        return getattr(self.rules if name in _RULE_NAMES else self.roi, name)

    def with_value(self, name: str, value: Any) -> Self:
        if name in _RULE_NAMES:
            return replace(self, rules=replace(self.rules, **{name: value}))
        return replace(self, roi=replace(self.roi, **{name: value}))


@dataclass(frozen=True)
class EventOptions:
    """The options of one call. A rule that is absent, or a list that is None, was not provided."""

    rules: Mapping[str, float]
    watch: Sequence[Zone] | None = None
    ignore: Sequence[Zone] | None = None
    skip: Sequence[str] | None = None

    def get_provided_names(self, stills: bool) -> list[str]:
        roi_names = [name for name in (*_ZONE_NAMES, "skip") if getattr(self, name) is not None]
        return [*self.rules, *([] if stills else roi_names)]

    def apply(self, settings: EventSettings, stills: bool) -> EventSettings:
        roi = (
            settings.roi
            if stills
            else settings.roi.with_overrides(self.watch, self.ignore, self.skip)
        )
        return EventSettings(replace(settings.rules, **self.rules), roi)


@dataclass(frozen=True)
class Override:
    """One stored setting of one camera."""

    value: Any
    """The user's value, or None if the model's applies."""
    model_value: Any
    """The model's value when it was last compared."""
    frame_size: Size
    """The frame size to which zone coordinates refer."""
    changed_at: float
    """The Unix time at which the user set `value`."""


type Overrides = dict[str, Override]


@dataclass
class SettingsResolver:
    """Combines a model's settings, the stored overrides and the options of a `score` call."""

    root: Path
    model_settings: EventSettings
    model_mtime: float
    options: EventOptions
    stills: bool
    _stored: dict[str, Overrides] = field(init=False)
    _resolved: dict[str, tuple[EventSettings, Overrides]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.options.apply(self.model_settings, self.stills)  # invalid zones fail before any work
        self._stored = _read_overrides(self.root)

    def resolve(self, camera: str, previous_camera: str = "") -> EventSettings:
        """Return the settings of `camera`, which inherits them if it was `previous_camera`."""
        if camera not in self._resolved:
            stored = self._stored.get(camera) or self._stored.get(previous_camera, {})
            self._resolved[camera] = self._merge(camera, stored)
        return self._resolved[camera][0]

    def save(self, cameras: Iterable[str]) -> None:
        changes = {
            camera: overrides
            for camera in set(cameras) & self._resolved.keys()
            if (overrides := self._resolved[camera][1]) != self._stored.get(camera, {})
        }
        if changes:
            with _lock_settings(self.root):
                _write_overrides(self.root, _read_overrides(self.root) | changes)

    def _merge(self, camera: str, stored: Overrides) -> tuple[EventSettings, Overrides]:
        settings, overrides, applied_options = self.model_settings, dict(stored), []
        frame_size, provided_names = settings.roi.size, self.options.get_provided_names(self.stills)
        for name, override in stored.items():
            if name in provided_names or (self.stills and name not in _RULE_NAMES):
                continue
            value, previous_model_value = override.value, override.model_value
            if name in _ZONE_NAMES:
                value, previous_model_value = (
                    boxes and _scale_boxes(boxes, override.frame_size, frame_size)
                    for boxes in (value, previous_model_value)
                )
            model_value = self.model_settings.get_value(name)
            if model_value != previous_model_value and self.model_mtime > override.changed_at:
                if value not in (None, model_value):
                    option = format_option_name(name)
                    log.info("%s: the model's new %s replaces the saved one.", camera, option)
                value = None
            overrides[name] = Override(value, model_value, frame_size, override.changed_at)
            if value not in (None, model_value):
                settings = settings.with_value(name, value)
                applied_options.append(_format_option(name, value))
        if applied_options:
            log.info("%s: using the saved settings %s", camera, " ".join(applied_options))
        settings = self.options.apply(settings, self.stills)
        for name in provided_names:
            value, model_value = settings.get_value(name), self.model_settings.get_value(name)
            if value != model_value:
                overrides[name] = Override(value, model_value, frame_size, time.time())
            elif name in stored:
                overrides[name] = replace(stored[name], value=None)
        return settings, overrides


def save_options(root: Path, manifests: Mapping[str, Manifest], options: EventOptions) -> None:
    """Store `options` for each camera. `manifests` holds one of its manifests before the change."""
    if not options.get_provided_names(stills=False):
        return
    with _lock_settings(root):
        stored = _read_overrides(root)
        for camera, manifest in manifests.items():
            previous = EventSettings.from_manifest(manifest)
            settings, overrides = (
                options.apply(previous, manifest.is_image_set),
                stored.get(camera, {}),
            )
            for name in options.get_provided_names(manifest.is_image_set):
                # Without an earlier override, the manifest still holds the model's value.
                baseline = overrides.get(name) or Override(
                    None, previous.get_value(name), previous.roi.size, 0
                )
                model_value = baseline.model_value
                if name in _ZONE_NAMES:
                    model_value = _scale_boxes(model_value, baseline.frame_size, settings.roi.size)
                overrides[name] = Override(
                    settings.get_value(name), model_value, settings.roi.size, time.time()
                )
            stored[camera] = overrides
        _write_overrides(root, stored)


def _scale_boxes(boxes: Iterable[Box], source_size: Size, target_size: Size) -> tuple[Box, ...]:
    x_scale, y_scale = (
        target / max(source, 1) for source, target in zip(source_size, target_size, strict=True)
    )
    return tuple(
        Box(round(x * x_scale), round(y * y_scale), round(width * x_scale), round(height * y_scale))
        for x, y, width, height in boxes
    )


def _format_option(name: str, value: Any) -> str:
    option = format_option_name(name)
    if name in _RULE_NAMES:
        return f"{option} {value:g}"
    if len(value) > 3:  # a mask image is stored as many rectangles
        return f"{option} ({len(value)} values)"
    texts = [f'"{item}"' if name == "skip" else ",".join(map(str, item)) for item in value]
    return " ".join(f"{option} {text}" for text in texts or ["none"])


def _lock_settings(root: Path) -> AbstractContextManager[object]:
    return acquire_lock(get_work_path(root, SETTINGS_FILE).with_suffix(".lock"))


def _read_overrides(root: Path) -> dict[str, Overrides]:
    """Return the stored overrides by camera."""
    if not (path := root / SETTINGS_FILE).exists():
        return {}
    check_regular_file(path)
    with wrap_errors(f"{path}: damaged; delete it", ValueError, KeyError, UsageError):
        stored = msgspec.convert(json.loads(path.read_bytes()), dict[str, dict[str, Override]])
        return {
            camera: {name: _validate_override(name, item) for name, item in overrides.items()}
            for camera, overrides in stored.items()
        }


def _validate_override(name: str, override: Override) -> Override:
    value = msgspec.convert(override.value, _VALUE_TYPES[name] | None)
    if value is not None and name in _RULE_NAMES:
        EventRules(**{name: value})
    elif value is not None and name == "skip":
        value = validate_reasons(value)
    model_value = msgspec.convert(override.model_value, _VALUE_TYPES[name])
    return replace(override, value=value, model_value=model_value)


def _write_overrides(root: Path, overrides_by_camera: Mapping[str, Overrides]) -> None:
    with replace_file_atomically(root / SETTINGS_FILE) as partial_path:
        # Unlike msgspec, json can encode the undecodable bytes of a path in a camera name.
        partial_path.write_text(json.dumps(overrides_by_camera, default=vars, indent=1), "utf-8")
