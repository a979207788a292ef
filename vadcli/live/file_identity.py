"""Recognize by content whether a scored file has grown, been overwritten or been renamed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vadcli.errors import VadError
from vadcli.live.processed_files import ProcessedFileLog, ProcessedFileRecord
from vadcli.results.manifest import Manifest
from vadcli.results.store import open_transaction
from vadcli.video.clips import Clip

_HEAD_BYTES = 1 << 16


def hash_head(clip: Clip) -> str:
    with suppress(VadError):  # the recorder has just deleted the file
        return clip.hash_content(_HEAD_BYTES)
    return ""


def is_overwritten(record: ProcessedFileRecord, clip: Clip) -> bool:
    """Return whether `clip` no longer contains the video of `record`.

    A file that grows keeps its earlier tail, and a preallocated one that is filled keeps its head.
    """
    if not record.tail_hash:
        return False
    if clip.size_bytes == record.size_bytes:
        return hash_head(clip) != record.head_hash
    return clip.hash_tail(record.size_bytes) != record.tail_hash


def try_update_mtime(record: ProcessedFileRecord, clip: Clip) -> bool:
    """If only the mtime of `clip` has changed, as in a copied directory, store it in `record`."""
    with suppress(VadError):  # the recorder has just deleted the file
        fingerprint = clip.compute_fingerprint()
        if (
            fingerprint.size_bytes == record.size_bytes
            and clip.hash_content() == record.content_hash
        ):
            record.mtime_ns = fingerprint.mtime_ns
            return True
    return False


def apply_renames(
    file_log: ProcessedFileLog,
    records: Sequence[ProcessedFileRecord],
    clips: Sequence[Clip],
    recorder_directory: Path,
    output_directory: Path,
) -> None:
    """Transfer each of `records`, with its result, to the clip that its file was renamed to.

    The result keeps its name, so the events keep their ids and are not alerted again.
    """
    names = (clip.path.relative_to(recorder_directory).as_posix() for clip in clips)
    new_clips = {
        name: clip for name, clip in zip(names, clips, strict=True) if name not in file_log.records
    }
    for record in records if new_clips else ():
        if not record.tail_hash or _contains_video(Clip(recorder_directory / record.file), record):
            continue
        for name, clip in new_clips.items():
            if clip.hash_tail(record.size_bytes) == record.tail_hash and _try_transfer_result(
                output_directory, record, clip
            ):
                file_log.rename(record, name)
                del new_clips[name]
                break


def _contains_video(clip: Clip, record: ProcessedFileRecord) -> bool:
    with suppress(VadError):  # the file is missing
        return record.matches(clip.compute_fingerprint()) or not is_overwritten(record, clip)
    return False


def _try_transfer_result(output_directory: Path, record: ProcessedFileRecord, clip: Clip) -> bool:
    """Make `clip` the source of the record's result if it starts with the scored content."""
    with suppress(VadError), open_transaction(output_directory, record.result) as transaction:
        manifest = Manifest.read(transaction.directory)
        if manifest.source_hash == clip.hash_content(record.size_bytes):
            transaction.commit(
                replace(manifest, source=str(clip.absolute_path)), keep=set(manifest.checksums)
            )
            return True
    return False
