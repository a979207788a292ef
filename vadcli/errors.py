"""Exceptions, whose messages are one line that names the file and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class VadError(Exception):
    """An input, model or directory cannot be used."""


class UsageError(VadError):
    """An argument is invalid, or arguments conflict."""


class StaleResultError(VadError):
    """A stored result is damaged or its source is missing, so it must be scored again."""


class IncompleteError(VadError):
    """Some inputs failed. `done` holds the results of the others, or None if there are none."""

    def __init__(self, done: Any, failures: list[VadError]) -> None:
        super().__init__("; ".join(map(str, failures)))
        self.done, self.failures = done, failures


@contextmanager
def wrap_errors(
    subject: object, *error_types: type[Exception], error_class: type[VadError] = VadError
) -> Iterator[None]:
    """Re-raise OSError and `error_types` as a VadError whose message starts with `subject`."""
    caught_types: tuple[type[Exception], ...] = (OSError, *error_types)
    try:
        yield
    except caught_types as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise error_class(f"{subject}: {cause.splitlines()[0]}") from error


@contextmanager
def wrap_unexpected_errors(subject: object) -> Iterator[None]:
    """Re-raise any exception as a VadError, so that a batch can continue without `subject`."""
    try:
        with wrap_errors(subject):
            yield
    except VadError:
        raise
    except Exception as error:
        raise VadError(f"{subject}: failed unexpectedly: {error!r}") from error
