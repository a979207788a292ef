"""Record which files existed when a directory was first watched. They cause no alerts."""

import logging
from collections.abc import Iterable
from pathlib import Path

import msgspec

from vadcli.files import replace_file_atomically
from vadcli.video.clips import Fingerprint

log = logging.getLogger(__name__)
BACKLOG_FILE_NAME = "backlog.vad.json"


def write_backlog(output_directory: Path, fingerprints: Iterable[Fingerprint]) -> None:
    """Files are identified by fingerprint, so renaming keeps them in and writing takes them out."""
    with replace_file_atomically(output_directory / BACKLOG_FILE_NAME) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(list(fingerprints)))


def read_backlog(output_directory: Path) -> set[Fingerprint]:
    path = output_directory / BACKLOG_FILE_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=set[Fingerprint])
    except FileNotFoundError:
        return set()
    except (OSError, msgspec.DecodeError) as error:
        log.warning("%s: ignored, so old video may cause alerts: %s", path, error)
        return set()
