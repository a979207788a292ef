"""maps.npz: anomaly maps in compressed chunks, stored before the ROI filter is applied."""

import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.npyio import NpzFile

from vadcli.arrays import Array
from vadcli.errors import StaleResultError, wrap_errors
from vadcli.events.anomaly_map import MAP_STEPS, AnomalyMap, ScoredFrame
from vadcli.preprocessing.grid import CELL, STRIDE

_CHUNK_LENGTH = 256
_WINDOW_DTYPE = np.dtype(
    [
        ("frame", "<i8"),
        ("time", "<f8"),
        ("score", "<f8"),
        ("fresh", "?"),
        ("right", "<f8"),
        ("down", "<f8"),
        ("first", "<i8"),
        ("last", "<i8"),
    ]
)
"""The stored fields of one map. It applies to the frames from `first` to `last`, inclusive."""
_IMAGES = "pictures"
_FORMAT_1_STEPS = 40


class MapWriter:
    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        self._buffered_maps: list[AnomalyMap] = []
        self._frame_ranges: list[list[int]] = []
        self._image_indices: dict[bytes, int] = {}

    def store_rows(self, rows: Iterable[ScoredFrame]) -> Iterator[ScoredFrame]:
        """Yield `rows` unchanged, and store their maps."""
        for row in rows:
            self._add_row(row)
            yield row

    def _add_row(self, row: ScoredFrame) -> None:
        if row.anomaly_map is None:
            return
        if self._buffered_maps and row.anomaly_map is self._buffered_maps[-1]:
            self._frame_ranges[-1][1] = row.frame
            return
        if len(self._buffered_maps) == _CHUNK_LENGTH:
            self._write_chunk()
        self._buffered_maps.append(row.anomaly_map)
        self._frame_ranges.append([row.frame, row.frame])

    def _write_chunk(self) -> None:
        anomaly_maps, image_indices = self._buffered_maps, self._image_indices
        windows = [
            (
                window.frame,
                window.time,
                window.score,
                window.is_segment_start,
                *window.offset,
                *frame_range,
            )
            for window, frame_range in zip(anomaly_maps, self._frame_ranges, strict=True)
        ]
        references = [
            (index, *patch, image_indices.setdefault(jpeg, len(image_indices)))
            for index, window in enumerate(anomaly_maps)
            for patch, jpeg in window.reference_images.items()
        ]
        arrays = {
            "windows": np.array(windows, _WINDOW_DTYPE),
            "maps": _encode_scores(np.stack([window.maps for window in anomaly_maps], 1)),
            "things": np.packbits([window.foreground_mask for window in anomaly_maps], -1),
            "similar": np.array(references, np.uint16).reshape(-1, 4),
        }
        if any(window.persistent_scores is not None for window in anomaly_maps):
            arrays["persistent"] = np.zeros_like(arrays["maps"][0])
            for index, window in enumerate(anomaly_maps):
                if window.persistent_scores is not None:
                    arrays["persistent"][index] = _encode_scores(window.persistent_scores)
        for name, values in arrays.items():
            self._write_array(f"{self._frame_ranges[-1][1]:010d}/{name}", values)
        self._buffered_maps, self._frame_ranges = [], []

    def _write_array(self, name: str, values: Array) -> None:
        with self._archive.open(f"{name}.npy", "w") as entry:
            np.save(entry, values)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._archive:
            if self._buffered_maps:
                self._write_chunk()
            for jpeg, index in self._image_indices.items():
                self._write_array(f"{_IMAGES}/{index}", np.frombuffer(jpeg, np.uint8))


class _Chunk(NamedTuple):
    anomaly_maps: list[AnomalyMap]
    first_frames: list[int]
    last_frames: list[int]


class MapReader:
    """Looks up anomaly maps by frame. It caches one chunk, so ascending order is fastest."""

    def __init__(
        self,
        path: Path,
        type_count: int | None = None,
        grid_shape: tuple[int, int] | None = None,
    ) -> None:
        """Maps must have `type_count` channels and `grid_shape` patches, where these are given."""
        self._path, self._type_count, self._grid_shape = path, type_count, grid_shape
        with self._wrap_errors():
            self._archive = NpzFile(path)  # type: ignore[arg-type]  # it also opens paths
            self._array_names = set(self._archive.files)
            prefixes = {name.split("/")[0] for name in self._array_names}
            self._chunk_ends = sorted(map(int, prefixes - {_IMAGES}))
        self._cached_index, self._cached_chunk = -1, _Chunk([], [], [])
        self._images: dict[int, bytes] = {}

    def get_map(self, frame: int) -> AnomalyMap | None:
        """Return the map that applies to `frame`, or None if the frame is unscored."""
        chunk_index = bisect_left(self._chunk_ends, frame)
        if chunk_index == len(self._chunk_ends):
            return None
        if chunk_index != self._cached_index:
            self._cached_index, self._cached_chunk = chunk_index, self._read_chunk(chunk_index)
        chunk = self._cached_chunk
        index = bisect_left(chunk.last_frames, frame)
        return chunk.anomaly_maps[index] if chunk.first_frames[index] <= frame else None

    def find_persistent_ranges(self) -> list[range]:
        """Return frame ranges outside which no map has persistent scores, reading no chunk."""
        return [
            range(previous_end + 1, end + 1)
            for previous_end, end in zip([-1, *self._chunk_ends], self._chunk_ends, strict=False)
            if f"{end:010d}/persistent" in self._array_names
        ]

    def __iter__(self) -> Iterator[AnomalyMap]:
        for chunk_index in range(len(self._chunk_ends)):
            yield from self._read_chunk(chunk_index).anomaly_maps

    def _read_chunk(self, chunk_index: int) -> _Chunk:
        prefix = f"{self._chunk_ends[chunk_index]:010d}"
        with self._wrap_errors():
            is_format_1 = f"{prefix}/moments" in self._array_names
            windows = self._read_windows(prefix, is_format_1)
            rows, columns = self._grid_shape or (None, None)
            maps = self._read_array(f"{prefix}/maps", self._type_count, len(windows), rows, columns)
            if not maps.size:
                raise ValueError(f"{prefix}/maps is empty, with shape {maps.shape}")
            self._grid_shape = grid_shape = maps.shape[2], maps.shape[3]
            cell_rows, cell_columns = ((length + 1) * STRIDE // CELL for length in grid_shape)
            packed_masks = self._read_array(
                f"{prefix}/things", len(windows), cell_rows, -(-cell_columns // 8)
            )
            foreground_masks = np.unpackbits(packed_masks, -1, cell_columns).view(bool)
            persistent_scores = self._read_persistent_scores(prefix, len(windows), grid_shape)
            images = {} if is_format_1 else self._read_images(prefix, len(windows))
        scores = maps.astype(np.float32) / (_FORMAT_1_STEPS if is_format_1 else MAP_STEPS)
        anomaly_maps = [
            AnomalyMap(
                frame=frame,
                time=time,
                score=score,
                maps=scores[:, index],
                foreground_mask=foreground_masks[index],
                is_segment_start=is_start,
                offset=(right, down),
                reference_images=images.get(index, {}),
                persistent_scores=persistent_scores.get(index),
            )
            for index, (frame, time, score, is_start, right, down, *_) in enumerate(
                windows.tolist()
            )
        ]
        return _Chunk(anomaly_maps, windows["first"].tolist(), windows["last"].tolist())

    def _read_windows(self, prefix: str, is_format_1: bool) -> Array:
        name = f"{prefix}/{'moments' if is_format_1 else 'windows'}"
        windows = stored = np.asarray(self._archive[name])
        if is_format_1:
            windows = np.zeros(len(stored), _WINDOW_DTYPE)
            fields = ["frame", "time", "score", "first", "last"]
            windows[fields] = stored[fields]
            windows["fresh"][1:] = stored["first"][1:] > stored["last"][:-1] + 1
        if windows.dtype != _WINDOW_DTYPE or windows.ndim != 1 or not windows.size:
            raise ValueError(f"{name} has dtype {windows.dtype} and shape {windows.shape}")
        if not all(np.isfinite(windows[key]).all() for key in ("time", "score", "right", "down")):
            raise ValueError(f"{name} has a value that is not finite")
        if (np.diff(windows["last"]) < 0).any() or windows["last"][-1] != int(prefix):
            raise ValueError(f"{name} must have ascending frames that end at {int(prefix)}")
        return windows

    def _read_persistent_scores(
        self, prefix: str, window_count: int, grid_shape: tuple[int, int]
    ) -> dict[int, Array]:
        """Return the nonzero persistent score maps by window index."""
        if (name := f"{prefix}/persistent") not in self._array_names:
            return {}
        scores = self._read_array(name, window_count, *grid_shape).astype(np.float32) / MAP_STEPS
        return {index: scores[index] for index in np.flatnonzero(scores.any((1, 2))).tolist()}

    def _read_images(
        self, prefix: str, window_count: int
    ) -> dict[int, dict[tuple[int, int], bytes]]:
        """Return the reference JPEGs by window index and patch."""
        references = self._read_array(f"{prefix}/similar", None, 4)
        if (references[:, 0] >= window_count).any():
            raise ValueError(f"{prefix}/similar has a window index >= {window_count}")
        images: dict[int, dict[tuple[int, int], bytes]] = {}
        for index, row, column, image_index in references.tolist():
            if image_index not in self._images:
                jpeg = self._read_array(f"{_IMAGES}/{image_index}", None)
                self._images[image_index] = jpeg.tobytes()
            images.setdefault(index, {})[row, column] = self._images[image_index]
        return images

    def _read_array(self, name: str, *shape: int | None) -> Array:
        """Read an array of unsigned integers. None in `shape` accepts any length."""
        values = np.asarray(self._archive[name])
        if (
            values.dtype.kind != "u"
            or values.ndim != len(shape)
            or any(
                expected not in (None, actual)
                for expected, actual in zip(shape, values.shape, strict=True)
            )
        ):
            expected_shape = str(shape).replace("None", "any")
            raise ValueError(
                f"{name} must be unsigned integers of shape {expected_shape}, "
                f"got {values.dtype} of shape {values.shape}"
            )
        return values

    def _wrap_errors(self) -> AbstractContextManager[None]:
        return wrap_errors(
            f"{self._path}: damaged; delete it and score the clip again",
            *(ValueError, LookupError, TypeError, EOFError, MemoryError, RuntimeError),
            *(zipfile.BadZipFile, zlib.error),
            error_class=StaleResultError,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()


def _encode_scores(scores: Array) -> Array:
    encoded: Array = (scores * MAP_STEPS).clip(max=65535).astype(np.uint16)
    return encoded
