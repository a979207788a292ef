"""Synthetic results for the report, and user actions on its page."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from tests.helpers import read_csv_rows, wait_until
from vadcli.api.tabulate import write_tables
from vadcli.arrays import Size
from vadcli.events.anomaly_map import AnomalyMap, ScoredFrame
from vadcli.events.roi import RoiConfig
from vadcli.results.manifest import MAPS, Manifest
from vadcli.results.maps import MapWriter
from vadcli.results.store import open_transaction
from vadcli.settings import EventRules
from vadcli.video.clips import Fingerprint

PLAYER = "document.getElementById('player')"
LEFT, RIGHT = 2, 20
"""Two patch columns that are far enough apart to form separate events."""


def copy_as_recording(result_directory, camera, start_time, **overrides):
    """Copy a result into results/, as a file that `camera` started to record at `start_time`."""
    start_time = datetime.fromisoformat(start_time).astimezone()
    name = f"{camera}/{start_time:%Y-%m-%d/%H-%M-%S%z}"
    directory = shutil.copytree(result_directory, Path("results", name))
    manifest = Manifest.read(directory)
    fields = {
        "clip": name,
        "source": f"/videos/{name}.mp4",
        "source_hash": name.encode().hex(),
        "camera": camera,
        "start_time": start_time.isoformat(),
        "duration_s": manifest.frame_count / 10,
    }
    manifest = replace(manifest, **fields | overrides)
    manifest.write(directory)
    (directory / "events.csv").unlink()  # Recomputed from the maps, with the new time and name.
    return manifest


def create_result(name, *objects, frame_count=200, persistent=(), unscored=(), **overrides):
    """Write a result at 10 frames/s. Each of `objects` is (patch column, first frame, scores).

    In the frames of `persistent`, LEFT has a persistent object. Those of `unscored` get no row.
    """
    maps = np.zeros((frame_count, 1, 15, 23), np.float32)
    persistent_scores = np.zeros((15, 23), np.float32)
    persistent_scores[7, LEFT] = 3
    for column, first_frame, scores in objects:
        maps[first_frame : first_frame + len(scores), 0, 7, column] = scores
    foreground_mask, size = np.ones((48, 72), bool), Size(360, 240)
    rows = []
    for frame, score in enumerate(maps.max((1, 2, 3)).tolist()):
        anomaly_map = AnomalyMap(frame, frame / 10, score, maps[frame], foreground_mask)
        if frame in persistent:
            anomaly_map = anomaly_map._replace(persistent_scores=persistent_scores)
        if frame not in unscored:
            rows.append(ScoredFrame(frame, frame / 10, score, anomaly_map))
    manifest = Manifest(
        clip=name,
        source=f"/videos/{name}.mp4",
        fingerprint=Fingerprint(1, len(name), 0),
        model_id="model",
        rules=EventRules(),
        size=size,
        frame_count=frame_count,
        anomaly_types=("fast",),
        roi=RoiConfig(size),
        source_hash=name.encode().hex(),
    )
    manifest = replace(manifest, **overrides)
    with open_transaction(Path("results"), name) as transaction:
        with MapWriter(transaction.staging_directory / MAPS) as map_writer:
            manifest = write_tables(
                transaction.staging_directory, map_writer.store_rows(rows), manifest
            )
        transaction.commit(manifest, set())


def read_page_content():
    html = Path("results/report.html").read_text("utf-8")
    return json.loads(re.search('type="application/json">(.*?)</script>', html)[1])


def click_event(page, rank):
    page.locator(".event").nth(rank).click()


def annotate_event(page, rank, key):
    click_event(page, rank)
    page.keyboard.press(key)


def get_verdicts(page):
    """Return "r", "f" or "-" for each listed event in rank order, excluding near misses."""
    verdicts = page.evaluate(
        "[...document.querySelectorAll('.event:not(.near-miss)')].map(e => e.dataset.verdict)"
    )
    return "".join(verdict[:1] or "-" for verdict in verdicts)


def download_file(page, button_selector):
    """Click the button and return the name and the bytes of the downloaded file."""
    browser = page.context.browser
    if browser.browser_type.name == "chromium":
        with page.expect_download() as download:
            page.click(button_selector)
        return download.value.suggested_filename, download.value.path().read_bytes()
    page.click(button_selector)  # Firefox emits no download event for a script's download.

    def get_file_sizes():
        with suppress(FileNotFoundError):  # Firefox renames the file during the download.
            return {path: path.stat().st_size for path in browser.download_directory.iterdir()}

    def find_completed_files():
        sizes = get_file_sizes()
        page.wait_for_timeout(200)
        is_complete = sizes and all(size and path.suffix != ".part" for path, size in sizes.items())
        return is_complete and len(sizes) == 1 and sizes == get_file_sizes() and sizes

    (path,) = wait_until(find_completed_files, 20)
    return path.name, Path(shutil.move(path, "downloaded")).read_bytes()


def save_annotations(page, path="review.csv"):
    Path(path).write_bytes(download_file(page, "#save")[1])
    return read_csv_rows(path)


def load_annotations(page, path):
    """Load the CSV at `path` into the page and return the resulting notice."""
    page.evaluate("document.getElementById('notice').hidden = true")
    page.set_input_files("#annotation-file", Path(path).absolute())
    page.wait_for_selector("#notice")
    return page.inner_text("#notice")


def wait_for_text(page, selector, text):
    page.locator(selector, has_text=text).wait_for()


def wait_for_playback(page):
    """Wait until the video plays, and return its time in seconds when that was first observed."""
    is_playing = f"{PLAYER}.videoWidth > 0 && !{PLAYER}.paused && !{PLAYER}.seeking"
    start_s = page.wait_for_function(f"{is_playing} && [{PLAYER}.currentTime]").json_value()[0]
    page.wait_for_function(f"{PLAYER}.currentTime > {start_s + 0.1}")
    return start_s
