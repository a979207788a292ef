"""Parse a site file. Each error names its key, and never includes a value that may be secret."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from vadcli.errors import UsageError, VadError, wrap_errors
from vadcli.events.roi import Zone
from vadcli.live.camera import CameraConfig, is_recorder_directory, load_video_model
from vadcli.live.processed_files import LOG_FILE_NAME
from vadcli.live.retention import check_keep_days
from vadcli.networks.devices import find_devices
from vadcli.notifications.services import create_apprise_client
from vadcli.notifications.webhook import validate_webhook_url
from vadcli.settings import DEFAULT_DEVICE, DEFAULT_RESULTS, EventRules, parse_zone
from vadcli.text import STREAM_SCHEMES, redact_url
from vadcli.video.urls import escape_url_password, is_stream

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_RULE_KEYS = [rule.name for rule in fields(EventRules)]
_SITE_KEYS = ["cameras", "notify", "webhook", "keep_days", "out", "device"]
_CAMERA_KEYS = [
    *("source", "model", *_RULE_KEYS),
    *("watch", "ignore", "skip", "insecure", "utc", "exclude"),
]
_TYPE_NAMES = {str: "a string", float: "a number", bool: "true or false", dict: "a table"}


@dataclass(frozen=True)
class SiteConfig:
    cameras: list[CameraConfig]
    out: Path = Path(DEFAULT_RESULTS)
    notify: list[str] = field(default_factory=list, repr=False)
    webhook: str | None = field(default=None, repr=False)
    keep_days: float | None = None
    device: str = DEFAULT_DEVICE


def read_site(path: Path, out: Path | None = None) -> SiteConfig:
    """`out` overrides the file's `out` key."""
    with wrap_errors(path, ValueError, error_class=UsageError):
        table = _TableReader(path, "", tomllib.loads(path.read_text("utf-8-sig")), _SITE_KEYS)
    with table.read_key("notify", list) as templates:
        notify = [_expand_url(template) for template in templates or ()]
    for ordinal, url in enumerate(notify, 1):
        with table.wrap_key_errors(f"notify, address {ordinal}"):
            create_apprise_client(url)
    with table.read_key("webhook", str) as template:
        webhook = template and validate_webhook_url(_expand_url(template))
    with table.read_key("keep_days", float) as keep_days:
        check_keep_days(keep_days)
    with table.read_key("out", str) as template:
        out = out or (table.resolve_path(template) if template else Path(DEFAULT_RESULTS))
    with table.read_key("cameras", dict) as camera_tables:
        if not camera_tables:
            raise UsageError("is missing; each camera needs a table such as [cameras.gate]")
    cameras: list[CameraConfig] = []
    for name, values in camera_tables.items():
        with table.wrap_key_errors(key := f"cameras.{name}"):
            if not isinstance(values, dict):
                raise UsageError("must be a table with a source and a model")
        camera = _read_camera(name, _TableReader(path, f"{key}.", values, _CAMERA_KEYS), out)
        with table.wrap_key_errors(key):
            _check_distinct_directory(camera, cameras)
        cameras.append(camera)
    with table.read_key("device", str) as device:
        if device:
            find_devices(device)
    return SiteConfig(cameras, out, notify, webhook, keep_days, device or DEFAULT_DEVICE)


class _TableReader:
    def __init__(
        self, path: Path, key_prefix: str, values: Mapping[str, Any], valid_keys: list[str]
    ) -> None:
        self._path, self._key_prefix = path, key_prefix
        self._values = {key.replace("-", "_"): value for key, value in values.items()}
        for key in self._values.keys() - valid_keys:
            with self.wrap_key_errors(key):
                raise UsageError(f"is not a valid key here; {_suggest_key(key, valid_keys)}")

    @contextmanager
    def wrap_key_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except VadError as error:
            cause = re.sub(r"^--[\w-]+ (?=must|takes)", "", str(error))
            raise UsageError(f"{self._path}: {self._key_prefix}{key}: {cause}") from None

    @contextmanager
    def read_key(self, key: str, expected_type: type, required: bool = False) -> Iterator[Any]:
        """Yield the value of `key` or None, and prefix errors in the block with `key`."""
        with self.wrap_key_errors(key):
            value = self._values.get(key)
            if required and value in (None, ""):
                raise UsageError("is missing")
            yield value if value is None else _convert_value(value, expected_type)

    def resolve_path(self, template: str) -> Path:
        expanded = _VARIABLE.sub(_get_variable, template)
        return self._path.parent / os.path.expanduser(expanded)  # noqa: PTH111


def _suggest_key(key: str, valid_keys: list[str]) -> str:
    if key in _SITE_KEYS:
        return "put it at the top of the file, before the first camera"
    if key in _CAMERA_KEYS:
        return "put it under a camera"
    matches = difflib.get_close_matches(key, valid_keys, 1)
    return f"did you mean {matches[0]}?" if matches else f"expected one of {', '.join(valid_keys)}"


def _convert_value(value: Any, expected_type: type) -> Any:
    if expected_type is list:
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise UsageError("must be a list of strings")
        return items
    if expected_type is float and type(value) is int:
        return float(value)
    if type(value) is not expected_type:
        raise UsageError(f"must be {_TYPE_NAMES[expected_type]}")
    return value


def _read_camera(name: str, table: _TableReader, results_root: Path) -> CameraConfig:
    with table.read_key("source", str, required=True) as template:
        source, redacted_source = _resolve_source(template, table)
    with table.read_key("model", str, required=True) as template:
        model = load_video_model(model_path := table.resolve_path(template))
    rules, roi = EventRules(model.threshold), model.roi
    for key in _RULE_KEYS:
        with table.read_key(key, float) as value:
            rules = rules if value is None else replace(rules, **{key: value})
    with table.read_key("watch", list) as zones:
        roi = roi.with_overrides(watch=_parse_zones(zones, table))
    with table.read_key("ignore", list) as zones:
        roi = roi.with_overrides(ignore=_parse_zones(zones, table))
    with table.read_key("skip", list) as reasons:
        roi = roi.with_overrides(
            skip=reasons and [reason for reason in reasons if reason != "none"]
        )
    camera = CameraConfig(
        name=name,
        source=source,
        redacted_source=redacted_source,
        log_name=name,
        model_path=model_path,
        model=model,
        roi=roi,
        rules=rules,
    )
    with table.wrap_key_errors("source"):
        camera = replace(camera, is_directory=_is_directory_source(camera, results_root))
    with table.read_key("insecure", bool) as insecure:
        camera = replace(camera, insecure=bool(insecure))
    for key, expected_type in (("utc", bool), ("exclude", list)):
        with table.read_key(key, expected_type) as value:
            if value and not camera.is_directory:
                raise UsageError("applies only if source is a recorder's directory")
            camera = replace(camera, **{key: value}) if value else camera
    return camera


def _resolve_source(template: str, table: _TableReader) -> tuple[str, str]:
    """Return the source and its redacted form, in which variables are not expanded."""
    if is_stream(source := _expand_url(template)):
        source = escape_url_password(source)
        try:
            parts = urlsplit(source)
            is_valid = source.isdecimal() or (parts.scheme in STREAM_SCHEMES and parts.port != 0)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UsageError("is not a valid URL, such as rtsp://user:${PASSWORD}@host:554/path")
        return source, redact_url(escape_url_password(template))
    path = table.resolve_path(template)
    redacted = str(table.resolve_path(".") / template) if path.exists() else redact_url(template)
    return str(path), redacted


def _is_directory_source(camera: CameraConfig, results_root: Path) -> bool:
    """A missing directory that has been watched before is assumed to be unmounted."""
    if is_stream(camera.source) or Path(camera.source).exists():
        return is_recorder_directory(camera.source, camera.redacted_source)
    if (results_root / camera.output_subdirectory / LOG_FILE_NAME).exists():
        return True
    raise UsageError(
        f"{camera.redacted_source}: no such file or directory; a URL starts with rtsp:// or http://"
    )


def _parse_zones(values: list[str] | None, table: _TableReader) -> list[Zone] | None:
    if values is None:
        return None
    zones = (parse_zone(value) for value in values if value != "none")
    return [table.resolve_path(zone) if isinstance(zone, str) else zone for zone in zones]


def _check_distinct_directory(camera: CameraConfig, other_cameras: list[CameraConfig]) -> None:
    directory = camera.output_subdirectory
    for other in other_cameras:
        if str(other.output_subdirectory).casefold() == str(directory).casefold():
            raise UsageError(f"would share {directory} with {other.name}; rename one of them")


def _expand_url(template: str) -> str:
    """Expand variables, and percent-encode the values of those in the credentials or the query."""

    def expand_variable(match: re.Match[str]) -> str:
        prefix, suffix = template[: match.start()], template[match.end() :]
        value = _get_variable(match)
        if "?" in prefix or (re.search("://[^/]*$", prefix) and re.match("[^/]*@", suffix)):
            return quote(value, safe=":", errors="surrogateescape")
        return value

    return _VARIABLE.sub(expand_variable, template)


def _get_variable(match: re.Match[str]) -> str:
    if not (value := os.environ.get(match[1])):
        raise UsageError(f"{match[1]} is not set in the environment")
    return value
