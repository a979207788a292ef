"""Checks that keep writes inside a results directory.

Results are copied between people, so every path and symbolic link in them is untrusted.
"""

import os
from pathlib import Path

from vadcli.errors import VadError

_MAX_COMPONENT_LENGTH = 255


def is_valid_path(path: str) -> bool:
    """Return whether the operating system accepts `path` as an argument."""
    try:
        os.fsencode(path)
    except UnicodeError:
        return False
    return "\0" not in path and all(len(part) <= _MAX_COMPONENT_LENGTH for part in Path(path).parts)


def is_safe_relative_path(path: str) -> bool:
    """Return whether `directory / path` is lexically below `directory`."""
    parsed = Path(path)
    return (
        is_valid_path(path)
        and bool(parsed.parts)
        and not parsed.anchor
        and os.pardir not in parsed.parts
    )


def is_inside(path: Path, directory: Path) -> bool:
    """Return whether `path` is `directory` or below it, with all symbolic links resolved."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(directory))


def check_inside(path: Path, directory: Path) -> None:
    """Raise a VadError if writing to `path` would write outside `directory`."""
    if not is_inside(path, directory):
        raise VadError(
            f"{path}: resolves to {os.path.realpath(path)}, outside {directory}; "
            "remove the symbolic link"
        )
