"""Read labels in any supported format. To add a format, add its reader to `READERS`."""

import logging
from collections.abc import Callable
from pathlib import Path

from vadcli.errors import VadError, wrap_errors
from vadcli.evaluation.labels.label import Label, NotLabelsError
from vadcli.evaluation.labels.masks import are_mask_images, read_mask_directory
from vadcli.evaluation.labels.matlab import read_mat, read_matlab_script
from vadcli.evaluation.labels.npy import read_npy
from vadcli.evaluation.labels.text import read_text_labels
from vadcli.files import check_regular_file
from vadcli.results.manifest import EVENTS
from vadcli.video.clips import (
    MANIFEST_FILE_NAME,
    MASK_DIRECTORY,
    select_frame_files,
    walk_directories,
)

log = logging.getLogger(__name__)

READERS: dict[str, Callable[[Path], list[Label]]] = {
    ".csv": read_text_labels,
    ".tsv": read_text_labels,
    ".txt": read_text_labels,
    ".m": read_matlab_script,
    ".mat": read_mat,
    ".npy": read_npy,
}


def read_labels(path: Path) -> list[Label]:
    """Read one label file, or all label files and mask directories below a directory."""
    with wrap_errors(path):
        path.stat()
    if not path.is_dir():
        if path.suffix.lower() not in READERS:
            raise VadError(f"{path}: labels must be a directory or one of {', '.join(READERS)}")
        return _read_label_file(path)
    labels = []
    for directory, files in walk_directories(path, input_only=False):
        if directory / MANIFEST_FILE_NAME in files:
            files = [file for file in files if file.name == EVENTS]
        images = select_frame_files(files)
        if images[1:] and (MASK_DIRECTORY.fullmatch(directory.name) or are_mask_images(images)):
            labels.append(read_mask_directory(directory, images))
        for file in files:
            if file.suffix.lower() in READERS and not file.name.startswith("~$"):
                labels += _read_or_skip_file(file)
    if not labels:
        raise VadError(f"{path}: no labels found in this directory")
    return labels


def _read_label_file(path: Path) -> list[Label]:
    check_regular_file(path)
    return READERS[path.suffix.lower()](path)


def _read_or_skip_file(path: Path) -> list[Label]:
    try:
        return _read_label_file(path)
    except NotLabelsError as error:
        if path.suffix.lower() in (".csv", ".tsv"):
            raise
        log.warning("skipping %s", error)
        return []
