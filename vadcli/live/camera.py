"""The validated configuration of a watched camera."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from vadcli.errors import VadError, wrap_errors
from vadcli.events.roi import RoiConfig
from vadcli.files import StrPath, check_writable
from vadcli.models.model import VideoModel, load_model
from vadcli.settings import EventRules
from vadcli.video.clips import IGNORE_MARKER, VIDEO_SUFFIXES, select_frame_files
from vadcli.video.urls import is_stream

LIVE_DIRECTORY_NAME = "live"
"""The subdirectory of the results root that contains one directory per camera."""


@dataclass(frozen=True)
class CameraConfig:
    name: str
    source: str = field(repr=False)
    redacted_source: str
    log_name: str
    model_path: Path
    model: VideoModel
    roi: RoiConfig
    rules: EventRules
    insecure: bool = False
    is_directory: bool = False
    """Whether `source` is a recorder's directory, even if it is currently unmounted."""
    utc: bool = False
    exclude: Sequence[str] = ()

    @property
    def output_subdirectory(self) -> Path:
        """The camera's directory, relative to the results root."""
        name = re.sub(r"[^\w-]+", "_", self.name).strip("_")[:100]
        return Path(LIVE_DIRECTORY_NAME, name or "_")


def is_recorder_directory(source: str, redacted_source: str) -> bool:
    """Return whether `source` is a recorder's directory, as opposed to a directory of frames."""
    if is_stream(source) or not Path(source).is_dir():
        return False
    with wrap_errors(redacted_source):
        paths = list(Path(source).iterdir())
    has_videos = any(path.suffix.lower() in VIDEO_SUFFIXES or path.is_dir() for path in paths)
    return has_videos or len(select_frame_files(paths)) < 2


def load_video_model(path: StrPath) -> VideoModel:
    model = load_model(path)
    if not isinstance(model, VideoModel):
        raise VadError(f"{path}: was trained with --stills, and cannot watch a camera")
    return model


def create_output_directory(directory: Path) -> None:
    """Create a camera's directory, with a marker that excludes its videos from clip discovery."""
    check_writable(directory)
    with wrap_errors(f"cannot write to {directory}"), suppress(FileExistsError):
        (directory / IGNORE_MARKER).touch(exist_ok=False)  # does not follow a symlink
