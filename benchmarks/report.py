"""The time to write and to load a site's report: python -m benchmarks.report

Each camera has a day of one-minute files. Their scores are synthetic, and every event has the
video and the thumbnail of a real event.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import vadcli
from benchmarks.common import DEFAULT_WORK_DIRECTORY, print_header, print_row
from vadcli.events.anomaly_map import ScoredFrame
from vadcli.report.media import MEDIA_DIRECTORY_NAME
from vadcli.results import tables
from vadcli.results.checksums import compute_checksum
from vadcli.results.clip_ranges import get_clip_name, get_thumbnail_name
from vadcli.results.identity import assign_event_ids_and_times
from vadcli.results.manifest import EVENTS, MAPS, SCORES
from vadcli.results.result import Result

ROOT = Path(__file__).parents[1]
CAMERAS = ("drive", "garage", "garden", "gate", "hall", "porch", "shop", "yard")
FILE_COUNT, FRAME_COUNT, EVENT_COUNT = 1440, 600, 500
START_TIME = datetime(2026, 3, 13, 8).astimezone()


def create_site(root: Path, templates: Sequence[Result]) -> None:
    rng = np.random.default_rng(0)
    event_indices = set(rng.choice(len(CAMERAS) * FILE_COUNT, EVENT_COUNT, replace=False).tolist())
    for index in range(len(CAMERAS) * FILE_COUNT):
        camera = CAMERAS[index // FILE_COUNT]
        start = START_TIME + timedelta(minutes=index % FILE_COUNT)
        template = templates[index % len(templates)]
        name = f"{camera}/{start:%Y-%m-%d/%H-%M-%S}"
        manifest = replace(
            template.manifest,
            clip=name,
            source=f"/videos/{name}.mp4",
            source_hash=f"{index:016x}",
            camera=camera,
            start_time=start.isoformat(),
            duration_s=60.0,
            frame_count=FRAME_COUNT,
            event_video_ranges_s={},
            continued_file=f"../{start - timedelta(minutes=1):%Y-%m-%d/%H-%M-%S}.mp4",
        )
        directory = root / name
        (directory / "events").mkdir(parents=True)
        scores, events, files = rng.random(FRAME_COUNT) * rng.uniform(0.1, 0.6), [], []
        if index in event_indices:
            event = replace(template.events[0], peak_score=1 + rng.exponential(0.5), id="")
            scores[event.start_frame : event.end_frame + 1] = event.peak_score
            events = assign_event_ids_and_times([event], manifest)
            files = [get_clip_name(1), get_thumbnail_name(1)]
            for file_name in files:  # a unique suffix, which players ignore
                (directory / file_name).write_bytes(
                    (template.folder / file_name).read_bytes() + b"%07d" % index
                )
        lines = (
            tables.format_score_line(ScoredFrame(frame, frame / 10, score, None), 1)
            for frame, score in enumerate(scores)
        )
        (directory / SCORES).write_text(tables.SCORES_HEADER + "".join(lines))
        tables.write_events(directory / EVENTS, name, events)
        os.link(template.folder / MAPS, directory / MAPS)
        checksums = {
            file_name: compute_checksum(directory / file_name)
            for file_name in (SCORES, EVENTS, MAPS, *files)
        }
        replace(manifest, checksums=checksums).write(directory)


def measure_report(results: Path, title: str) -> None:
    before, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "vadcli", "report", results]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    wall_s, after = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print_row(title, f"{wall_s:.1f} s", f"{cpu_s:.1f} s")


def measure_page_load(page_path: Path, run_count: int) -> None:
    """Time from the request until the list, the timelines and the first frame are shown."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        wall_times, cpu_times = [], []
        for _ in range(run_count):
            page = browser.new_page()
            cdp_session = page.context.new_cdp_session(page)
            cdp_session.send("Performance.enable")
            start_time = time.perf_counter()
            page.goto(page_path.absolute().as_uri())
            page.wait_for_function(
                "player.readyState >= 2 && document.querySelector('.timeline').width != 300"
            )
            wall_times.append(time.perf_counter() - start_time)
            metrics = cdp_session.send("Performance.getMetrics")["metrics"]
            cpu_times += [metric["value"] for metric in metrics if metric["name"] == "ProcessTime"]
            page.context.close()
    for title, aggregate in (("median", np.median), ("slowest", max)):
        print_row(
            f"Opening in Chromium, {title} of {run_count}",
            f"{aggregate(wall_times):.2f} s",
            f"{aggregate(cpu_times):.2f} s",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK_DIRECTORY, help="for inputs")
    work_directory = parser.parse_args().work / "report"
    site_directory, completion_marker = work_directory / "site", work_directory / "complete"
    if not completion_marker.exists():
        shutil.rmtree(work_directory, ignore_errors=True)
        video_directory, model = ROOT / "sample_videos/test", ROOT / "models/sample.safetensors"
        templates = vadcli.score(
            video_directory, model, work_directory / "real", overlay=False, clips=True
        )
        create_site(site_directory, [result for result in templates if result.events])
        completion_marker.touch()
    shutil.rmtree(site_directory / MEDIA_DIRECTORY_NAME, ignore_errors=True)
    print_header(
        f"{len(CAMERAS)} cameras x {FILE_COUNT:,} files, {EVENT_COUNT} events", "Wall", "CPU"
    )
    measure_report(site_directory, "vad report, the first time")
    measure_report(site_directory, "vad report, again")
    measure_page_load(site_directory / "report.html", 5)


if __name__ == "__main__":
    main()
