"""Collect the errors of individual inputs, so that the other inputs are still processed."""

import logging
from collections.abc import Sequence
from pathlib import Path

from vadcli.errors import IncompleteError, VadError
from vadcli.video.clips import Clip, find_clips

log = logging.getLogger(__name__)


class ErrorCollector(list[VadError]):
    """A list that logs each error when it is appended, not at the end of a long run."""

    def append(self, error: VadError) -> None:
        log.error("%s", error)
        super().append(error)

    def find_clips(
        self, paths: Sequence[Path], stills: bool, exclude: Sequence[str] = ()
    ) -> list[Clip]:
        clips, errors = find_clips(paths, stills, exclude)
        for error in errors:
            self.append(error)
        return clips

    def raise_if_empty(self, remaining_inputs: object) -> None:
        if not remaining_inputs:
            raise IncompleteError(None, list(self)) if self else VadError("no input is left")

    def raise_if_failed[T](self, result: T) -> T:
        """Return `result`, or raise an IncompleteError that carries it if any input failed."""
        if self:
            raise IncompleteError(result, list(self))
        return result
