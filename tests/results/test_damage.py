"""A damaged or locked result does not affect other results, and can be repaired."""

import json
import os
import shutil
from pathlib import Path

import pytest

import vadcli
from tests.helpers import SAMPLE_MODEL_PATH, get_sample_path, read_csv_rows, store_result

NO_OVERLAY_OPTIONS = ("--model", SAMPLE_MODEL_PATH, "--no-overlay")
EVENT_SCORES = [0] * 20 + [2] * 10 + [0] * 20


def replace_field(name, value):
    return lambda text: json.dumps(json.loads(text) | {name: value})


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("manifest.vad.json", lambda _: "[" * 200_000),
        ("manifest.vad.json", replace_field("source_path", 3)),
        ("manifest.vad.json", replace_field("checksums", [])),
        ("manifest.vad.json", replace_field("event_rules", {"threshold": -1})),
        ("manifest.vad.json", replace_field("duration_s", None)),
        ("manifest.vad.json", replace_field("frame_count", 0)),
        ("scores.csv", lambda text: text[:50]),
    ],
)
def test_damaged_result_does_not_block_others(vad, name, damage):
    for clip in ("bad", "good"):
        store_result("results", f"/{clip}.mp4", EVENT_SCORES)
    path = Path("results/bad", name)
    path.write_text(damage(path.read_text()))
    for command in (("events", "--threshold", 1.5), ("report",)):
        process = vad(*command, status=1)
        (line,) = (line for line in process.stderr.splitlines() if line.startswith("error"))
        assert str(path) in line
    page = Path("results/report.html").read_text("utf-8")
    assert '"damagedResultCount": 1' in page
    assert '"name": "good"' in page
    assert '"threshold": 1.5' in page
    assert "quiet: no events" in vad("score", get_sample_path("quiet"), *NO_OVERLAY_OPTIONS).stdout


@pytest.mark.parametrize("preserve_mtime", [False, True])
def test_rescoring_repairs_corruption_in_the_tail_of_the_maps(vad, monkeypatch, preserve_mtime):
    monkeypatch.setattr("vadcli.results.checksums._HEAD_BYTES", 1000)
    vad("score", get_sample_path("runner"), *NO_OVERLAY_OPTIONS)
    maps = Path("results/runner/maps.npz")
    content, status = bytearray(maps.read_bytes()), maps.stat()
    content[len(content) // 2] ^= 1
    maps.write_bytes(content)
    os.utime(maps, ns=(0, status.st_mtime_ns * preserve_mtime))
    assert "maps.npz" in vad("events", "--threshold", 1.3, status=1).stderr
    # Corruption that preserves the mtime is detected only when the maps are needed.
    vad(
        "score",
        get_sample_path("runner"),
        *NO_OVERLAY_OPTIONS,
        *("--threshold", 1.2) * preserve_mtime,
    )
    assert "runner: 1 event" in vad("events", "--threshold", 1.3).stdout


def test_file_locked_on_windows_leaves_its_result_intact(
    vad, scored_results_directory, monkeypatch
):
    shutil.copytree(scored_results_directory / "runner", "results/runner")
    Path("results/.vad").mkdir()
    locked_path = Path("results/runner/events.csv").absolute()
    before = {path: path.read_bytes() for path in locked_path.parent.rglob("*.*")}

    def deny_access(operation):
        def wrapper(*paths, **options):
            if locked_path in [Path(path).absolute() for path in paths]:
                raise PermissionError(13, "The file is being used by another process")
            return operation(*paths, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("unlink", "rename", "replace"):
            patch.setattr(Path, name, deny_access(getattr(Path, name)))
        (line,) = vad("events", "--threshold", 4, status=1).stderr.splitlines()
        assert "events.csv: is open in another program" in line
        assert len(vadcli.load_results("results")[0].events) == 1
        assert {path: path.read_bytes() for path in locked_path.parent.rglob("*.*")} == before
    locked_path.write_text("saved from Excel")
    vad("events", "--threshold", 4)
    assert read_csv_rows(locked_path) == []
    assert locked_path.with_stem("events.edited").read_text() == "saved from Excel"


def test_eval_prints_the_other_clips_if_a_manifest_is_damaged(vad):
    for clip in ("bad", "good"):
        store_result("results", f"/{clip}.mp4", EVENT_SCORES)
    Path("labels.csv").write_text(Path("results/good/events.csv").read_text())
    Path("results/bad/manifest.vad.json").write_text("{")
    process = vad("eval", "--gt", "labels.csv", status=1)
    assert "Frame AUC" in process.stdout
    assert "manifest.vad.json: damaged" in process.stderr
