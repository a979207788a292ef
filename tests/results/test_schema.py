"""Stored results are validated on loading: an invalid value gives one error that names it."""

import json
import math
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vadcli
from tests.helpers import ROOT, store_result
from vadcli.errors import VadError
from vadcli.results.checksums import compute_checksum
from vadcli.results.manifest import Manifest
from vadcli.results.schema import ManifestRecord
from vadcli.results.unread import UnreadFile, read_unread_files, record_unread_files

FORMAT_1_RESULT = ROOT / "tests/project/format1/results/clip"
FORMAT_2_RESULTS = ROOT / "tests/project/format2/results"
CLIP = "2026-03-14_21-30-10"
EVENT_SCORES = [0] * 20 + [2] * 10 + [0] * 20
INVALID_EVERYWHERE = [math.nan, math.inf, -1e300, {"key": None}, [None]]
SUSPICIOUS_VALUES = [None, True, 0, -1, 1, 10**30, 1e6, 1e-9, "", "x", "\0", "\ud800", "..", [], {}]


def replace_field(directory, field_path, value):
    """Set the manifest value at `field_path`, a sequence of keys and indices."""
    path = Path(directory, "manifest.vad.json")
    parent = record = json.loads(path.read_text())
    for key in field_path[:-1]:
        parent = parent[key]
    parent[field_path[-1]] = value
    path.write_text(json.dumps(record))


def list_field_paths(value, prefix=()):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*prefix, key)
            yield from list_field_paths(child, (*prefix, key))


def copy_results(format_version):
    shutil.rmtree("results", ignore_errors=True)
    shutil.copytree(FORMAT_2_RESULTS, "results")
    directory = Path("results", CLIP)
    if format_version == 3:
        Manifest.read(directory).write(directory)
    return directory, json.loads((directory / "manifest.vad.json").read_text())


@pytest.mark.parametrize("directory", [FORMAT_1_RESULT, FORMAT_2_RESULTS / CLIP])
def test_earlier_formats_migrate_without_loss(directory):
    old_record = json.loads((directory / "manifest.vad.json").read_text())
    manifest = Manifest.read(directory)
    manifest.write(Path())
    record = json.loads(Path("manifest.vad.json").read_text())
    assert list(record) == list(ManifestRecord.__struct_fields__)
    assert (record["format"], record["frame_count"]) == (3, old_record["frames"])
    assert record["duration_s"] == old_record.get("seconds", 0)
    for name in old_record.keys() - {"format"}:
        assert old_record[name] in record.values(), name
    assert Manifest.read(Path()) == manifest


def test_new_fields_and_undecodable_file_names_round_trip():
    source = os.fsdecode(b"/video/\xff.mp4") if os.name == "posix" else "/video/a.mp4"
    manifest = Manifest.read(FORMAT_1_RESULT)
    manifest = replace(manifest, source=source, context_s=12.5, lookahead_s=4.0)
    manifest.write(Path())
    assert Manifest.read(Path()) == manifest


@pytest.mark.parametrize(
    ("format_version", "field", "value"),
    [
        (2, "seconds", None),
        (2, "frames", 0),
        (2, "size", [-160, 64]),
        (2, "kinds", ["sideways"]),
        (2, "start_time", "yesterday"),
        (3, "duration_s", None),
        (3, "frame_count", 0),
        (3, "frame_size", [0, 0]),
        (3, "anomaly_types", []),
        (3, "start_time", "9999-12-31T23:59:59+00:00"),
        (3, "header_creation_time", "2026-13-01"),
        (3, "active_range_s", [5, 1]),
        (3, "source_fingerprint", "1:2"),
        (3, "source_path", "a\0b"),
        (3, "unknown_field", 1),
    ],
)
def test_error_names_file_and_field(format_version, field, value):
    directory, _ = copy_results(format_version)
    replace_field(directory, [field], value)
    with pytest.raises(VadError, match=rf"manifest\.vad\.json: .*\b{field}\b"):
        Manifest.read(directory)


@pytest.mark.parametrize("format_version", [2, 3])
def test_every_field_rejects_invalid_values(format_version):
    directory, record = copy_results(format_version)
    for field_path in list_field_paths(record):
        for value in INVALID_EVERYWHERE:
            (directory / "manifest.vad.json").write_text(json.dumps(record))
            replace_field(directory, field_path, value)
            # "format" is invalid before the names of the other fields are known.
            field = "" if field_path == ("format",) else field_path[0]
            with pytest.raises(VadError, match=rf"manifest\.vad\.json: .*{field}"):
                Manifest.read(directory)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.randoms(use_true_random=True))
def test_mutated_field_never_causes_a_traceback(random):
    directory, record = copy_results(3)
    field_paths = list(list_field_paths(record))
    while True:  # values that the schema rejects never reach a command
        (directory / "manifest.vad.json").write_text(json.dumps(record))
        replace_field(directory, random.choice(field_paths), random.choice(SUSPICIOUS_VALUES))
        with suppress(VadError):
            Manifest.read(directory)
            break
    for command in (
        lambda: vadcli.evaluate("results", "results"),
        vadcli.write_report,
        lambda: vadcli.recut(threshold=1.1),
    ):
        try:
            command()
        except VadError as error:
            assert "failed unexpectedly" not in str(error)  # noqa: PT017


def test_newer_format_asks_for_an_upgrade():
    directory, _ = copy_results(3)
    replace_field(directory, ["format"], 4)
    with pytest.raises(VadError, match="written by a newer vad"):
        Manifest.read(directory)


def test_invalid_manifest_is_not_written():
    with pytest.raises(VadError, match="duration_s"):
        replace(Manifest.read(FORMAT_1_RESULT), duration_s=math.nan).write(Path())
    assert not Path("manifest.vad.json").exists()


def test_unread_files_migrate_and_are_validated():
    path = Path("unread.vad.json")
    entry = {"camera": "yard", "start_time": "2026-03-14T21:30:00+00:00", "cause": "is empty"}
    path.write_text(json.dumps({"/a.mp4": entry}))
    record_unread_files(Path(), {"/b.mp4": UnreadFile("yard", "", "is empty")}, [])
    record = json.loads(path.read_text())
    assert (record["format"], record["files"][0]) == (3, {"source_path": "/a.mp4"} | entry)
    assert list(read_unread_files(Path())) == ["/a.mp4", "/b.mp4"]
    for field, value in (("camera", None), ("start_time", "noon"), ("cause", 3)):
        invalid_entry = entry | {field: value}
        for record in (
            {"/a.mp4": invalid_entry},
            {"format": 3, "files": [{"source_path": "/a.mp4"} | invalid_entry]},
        ):
            path.write_text(json.dumps(record))
            with pytest.raises(VadError, match=rf"unread\.vad\.json: .*{field}"):
                read_unread_files(Path())


def set_first_score_to_nan(windows):
    windows["score"][0] = math.nan
    return windows


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("maps", lambda maps: maps[:, 1:]),
        ("maps", lambda maps: maps.repeat(2, 0)),
        ("maps", lambda maps: maps[0]),
        ("maps", lambda maps: maps[:, :, :0]),
        ("maps", lambda maps: maps * math.nan),
        ("things", lambda masks: masks[:, 1:]),
        ("windows", lambda windows: windows[::-1]),
        ("windows", lambda windows: windows["frame"]),
        ("windows", set_first_score_to_nan),
        ("similar", lambda _: np.array([[500, 0, 0, 0]], np.uint16)),
        ("persistent", lambda _: np.ones((50, 2, 2), np.uint16)),
    ],
)
def test_invalid_array_error_names_file_and_array(name, corrupt):
    store_result("results", "/clip.mp4", EVENT_SCORES)
    path = Path("results/clip/maps.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    key = f"0000000049/{name}"
    np.savez(path, **arrays | {key: corrupt(arrays.get(key))})
    replace_field(path.parent, ["checksums", path.name], compute_checksum(path))
    with pytest.raises(VadError, match=rf"maps\.npz: .*{key}"):
        vadcli.recut(threshold=1.5)


def test_zones_reject_maps_of_another_size():
    store_result("results", "/clip.mp4", EVENT_SCORES)
    replace_field("results/clip", ["roi", "size"], [320, 240])
    with pytest.raises(VadError, match=r"maps\.npz: .*shape \(1, 50, 15, 20\)"):
        vadcli.recut(ignore=[(0, 0, 10, 10)])
