"""Resolve the clip names in labels to the paths of scored sources."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from vadcli.errors import VadError
from vadcli.text import escape_control_characters


class SourceIndex:
    """Looks up paths by name: their trailing components, with or without the extension."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._by_basename: dict[str, list[tuple[int, tuple[str, ...]]]] = defaultdict(list)
        for index, path in enumerate(paths):
            *directories, file_name = _split_path(path)
            for basename in {file_name, PurePosixPath(file_name).stem}:
                self._by_basename[basename.casefold()].append((index, (*directories, basename)))

    def find_unique(self, names: Sequence[str], location: object) -> int | None:
        """Return the index of the path matched by the first of `names` that matches any.

        An ambiguous name raises a `VadError` whose message starts with `location`.
        """
        for name in names:
            if indices := self.find_all(name):
                if len(indices) > 1:
                    candidates = ", ".join(self._paths[index] for index in indices[:10])
                    raise VadError(
                        f"{location}: {name} could be any of {candidates}; prefix it with its "
                        "directory in the labels, or delete the other results"
                    )
                return indices[0]
        return None

    def get_shortest_unique_name(self, index: int) -> str:
        components = _split_path(self._paths[index])
        names = ("/".join(components[-length:]) for length in range(1, len(components) + 1))
        return next(
            (name for name in names if self.find_all(name) == [index]), "/".join(components)
        )

    def find_all(self, name: str) -> list[int]:
        """Return the indices of the paths that `name` matches, ignoring case only if none does."""
        query = _split_path(name)
        candidates = [
            (index, components[-len(query) :])
            for index, components in self._by_basename.get(query[-1].casefold(), [])
        ]
        exact_matches = [index for index, suffix in candidates if suffix == query]
        folded_query = "/".join(query).casefold()
        return exact_matches or [
            index for index, suffix in candidates if "/".join(suffix).casefold() == folded_query
        ]


def _split_path(path: str) -> tuple[str, ...]:
    normalized = unicodedata.normalize("NFC", escape_control_characters(path)).replace("\\", "/")
    return PurePosixPath(normalized).parts or ("",)
