"""Progress bars, on standard error and only if that is a terminal."""

import sys
import threading
from collections.abc import Iterable

from tqdm import tqdm

from vadcli.text import escape_control_characters

_hidden = threading.Event()


def hide_progress() -> None:
    """Disable progress bars in this process. Those of workers would overwrite each other."""
    _hidden.set()


def track_progress[T](
    items: Iterable[T], description: str, unit: str, total: int | None = None
) -> Iterable[T]:
    if _hidden.is_set() or not (sys.stderr and sys.stderr.isatty()):
        return items
    label = escape_control_characters(description)
    return tqdm(items, desc=label, total=total, leave=False, unit=unit, delay=0.5)
