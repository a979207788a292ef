"""Checksums that detect whether a result file was modified after it was written."""

import zlib
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

_HEAD_BYTES = 1 << 20


def compute_checksum(path: Path) -> str:
    """Return "size:head_crc", and for a file over 1 MiB "size:head_crc:tail_crc:mtime_ns"."""
    status = path.stat()
    with path.open("rb") as file:
        checksum = f"{status.st_size}:{_compute_head_crc(file)}"
        if status.st_size > _HEAD_BYTES:
            checksum += f":{_compute_tail_crc(file)}:{status.st_mtime_ns}"
    return checksum


def is_intact(path: Path, checksum: str, trust_mtime: bool = True) -> bool:
    """Return whether `path` matches `checksum`.

    With `trust_mtime`, the tail is read only if the mtime has changed, which keeps reruns fast.
    """
    size, *fields = checksum.split(":")
    try:
        status = path.stat()
    except OSError:
        return False
    if not S_ISREG(status.st_mode) or str(status.st_size) != size:
        return False
    with path.open("rb") as file:
        if _compute_head_crc(file) != fields[0]:
            return False
        if len(fields) < 3 or (trust_mtime and fields[2] == str(status.st_mtime_ns)):
            return True
        return fields[1] == _compute_tail_crc(file)


def _compute_head_crc(file: BinaryIO) -> str:
    return f"{zlib.crc32(file.read(_HEAD_BYTES)):08x}"


def _compute_tail_crc(file: BinaryIO) -> str:
    crc = 0
    while block := file.read(_HEAD_BYTES):
        crc = zlib.crc32(block, crc)
    return f"{crc:08x}"
