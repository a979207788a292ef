"""`vad watch --site` on eight RTSP streams with outages. Needs Linux, ffmpeg, mediamtx and ntfy.

Each stream loops the sample courtyard at 640x360 and 10 fps, with constant pedestrian traffic and
one runner or cyclist per loop. Every five minutes each camera disconnects for 10 s, and one of
them once for 75 s. No event falls within an outage.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import cv2

import vadcli
from benchmarks.common import print_header, print_row, write_video
from sample_videos.render import FPS, Person, find_visible_range, generate_crowd, render_frames
from tests.helpers import VAD_COMMAND
from tests.servers import NtfyServer, RtspServer
from vadcli.results.recordings import merge_event_segments

SIZE, LOOP_S, EVENT_START_S = (640, 360), 100, 50
EVENT_ACTORS = {
    "runner": Person(5, 235, EVENT_START_S, speed=3.6),
    "cyclist": Person(8, 270, EVENT_START_S, speed=-4.2, is_cycling=True),
}
LOOPS_BETWEEN_OUTAGES, OUTAGE_S, LONG_OUTAGE_S = 3, 10, 75
WARM_UP_S = 180


def render_video(path: Path, seed: int, *actors: Person) -> Path:
    if not path.exists():
        images = render_frames([*generate_crowd(seed, LOOP_S), *actors], LOOP_S, seed)
        resized_images = (cv2.resize(image, SIZE, interpolation=cv2.INTER_AREA) for image in images)
        write_video(path, resized_images, FPS, crf="23", g="20", bf="0", preset="veryfast")
    return path


@dataclass
class Publisher:
    name: str
    video: Path
    event_range_s: tuple[float, float]
    """The interval of `video` in which the anomalous actor is visible."""
    event_intervals: list[tuple[float, float]] = field(default_factory=list)
    """The Unix time interval of each event that was published."""
    outage_count: int = 0

    def publish_until(self, server: RtspServer, index: int, end_time: float) -> None:
        """Start times are staggered by `index`, and so are the events and outages."""
        time.sleep(5 * index)
        loop_count = 1 + index % LOOPS_BETWEEN_OUTAGES
        while (remaining_s := end_time - time.time()) > 0:
            start_time, duration_s = time.time(), min(loop_count * LOOP_S, remaining_s)
            server.publish(self.name, self.video, "-t", duration_s, loop=True).wait()
            for start in range(0, round(duration_s - self.event_range_s[1] - 5), LOOP_S):
                self.event_intervals.append(
                    tuple(start_time + start + offset_s for offset_s in self.event_range_s)
                )
            self.outage_count += duration_s < remaining_s
            pause_s = LONG_OUTAGE_S if (index, self.outage_count) == (0, 1) else OUTAGE_S
            time.sleep(max(0, min(pause_s, end_time - time.time())))
            loop_count = LOOPS_BETWEEN_OUTAGES


def read_resource_usage(pid: int) -> tuple[float, float]:
    """Return the process's cumulative CPU seconds and resident megabytes."""
    stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks, pages = sum(map(int, stat[11:15])), int(stat[21])
    return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--cameras", type=int, default=8)
    parser.add_argument("--work", type=Path, default="build/benchmarks/site")
    options = parser.parse_args()
    work_directory, run_directory = options.work.absolute(), options.work.absolute() / "run"
    normal = [render_video(work_directory / "normal" / f"{seed}.mp4", seed) for seed in (1, 2, 3)]
    videos = [
        (
            render_video(work_directory / f"{name}.mp4", seed, actor),
            [n / FPS for n in find_visible_range(actor, LOOP_S)],
        )
        for seed, (name, actor) in enumerate(EVENT_ACTORS.items(), 10)
    ]
    if not (model := work_directory / "model.safetensors").exists():
        vadcli.train(normal, model)
    publishers = [
        Publisher(f"cam{n + 1}", *videos[n % len(videos)]) for n in range(options.cameras)
    ]
    shutil.rmtree(run_directory, ignore_errors=True)
    run_directory.mkdir()

    with ExitStack() as stack:
        server = stack.enter_context(RtspServer(run_directory))
        ntfy = stack.enter_context(NtfyServer(run_directory))
        (run_directory / "site.toml").write_text(
            f'notify = ["{ntfy.url}"]\nkeep_days = 30\n'
            + "".join(
                f'[cameras.{publisher.name}]\nsource = "{server.get_url(publisher.name)}"\n'
                f"model = {json.dumps(str(model))}\n"
                for publisher in publishers
            )
        )
        stdout, stderr = (
            stack.enter_context((run_directory / name).open("w")) for name in ("out", "err")
        )
        command = [
            *VAD_COMMAND,
            "watch",
            "--site",
            run_directory / "site.toml",
            "--out",
            run_directory / "results",
        ]
        watcher = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        stack.callback(watcher.kill)
        start_time = time.time()
        end_time = start_time + 60 * options.minutes
        threads = [
            threading.Thread(
                target=publisher.publish_until, args=(server, index, end_time), daemon=True
            )
            for index, publisher in enumerate(publishers)
        ]
        for thread in threads:
            thread.start()
        samples = []
        while time.time() < end_time:
            time.sleep(1)
            samples.append(
                (time.time() - start_time, *read_resource_usage(watcher.pid), os.getloadavg()[0])
            )
        watcher.terminate()
        if watcher.wait():
            sys.exit(f"vad failed; see {run_directory / 'err'}")
        for thread in threads:
            thread.join()
        print_resource_usage(samples)
        print_event_statistics(publishers, run_directory, ntfy)


def print_resource_usage(samples: list[tuple[float, float, float, float]]) -> None:
    times, cpu_s, megabytes, load = zip(*samples, strict=True)
    print_header("Cost of vad", "Measured")
    print_row("Cores, over the whole run", f"{cpu_s[-1] / times[-1]:.2f}")
    minute_loads = (
        (cpu_s[n] - cpu_s[n - 60]) / (times[n] - times[n - 60]) for n in range(60, len(cpu_s))
    )
    print_row("Cores, in the busiest minute", f"{max(minute_loads):.2f}")
    print_row("Peak memory", f"{max(megabytes):.0f} MB")
    if len(steady_megabytes := megabytes[WARM_UP_S:]) >= 4:
        quarter_length = len(steady_megabytes) // 4
        means = (
            statistics.mean(steady_megabytes[n * quarter_length : (n + 1) * quarter_length])
            for n in range(4)
        )
        print_row(
            f"Memory by quarter, after {WARM_UP_S} s", ", ".join(f"{m:.0f}" for m in means) + " MB"
        )
    print_row("Mean load of the machine", f"{statistics.mean(load):.1f} on {os.cpu_count()} cores")


def print_event_statistics(
    publishers: list[Publisher], run_directory: Path, ntfy: NtfyServer
) -> None:
    def parse_timestamp(text: str) -> float:
        return datetime.fromisoformat(text).timestamp()

    def compute_delivery_delay(alert: dict) -> float:
        """Return the seconds until the first message with the alert's camera and start time."""
        prefix = f"{alert['camera']}, {alert['start_time'][:19].replace('T', ' ')}: "
        arrivals = (m["arrived"] for m in ntfy.messages if prefix in m["message"])
        return next(arrivals, float("inf")) - parse_timestamp(alert["time"])

    alerts = map(json.loads, (run_directory / "out").read_text().splitlines())
    start_alerts = [alert for alert in alerts if alert["event"] == "start"]
    results = vadcli.load_results(run_directory / "results")
    stored_ids = {event.segments[0].event.id for event in merge_event_segments(results)}
    alerts_by_event = [
        [
            alert
            for alert in start_alerts
            if alert["camera"] == publisher.name
            and first - 2 < parse_timestamp(alert["start_time"]) < end
        ]
        for publisher in publishers
        for first, end in publisher.event_intervals
    ]
    first_alerts = [matches[0] for matches in alerts_by_event if matches]
    delivery_delays = [compute_delivery_delay(alert) for alert in first_alerts]
    detection_delays = [
        parse_timestamp(alert["time"]) - parse_timestamp(alert["start_time"])
        for alert in first_alerts
    ]
    message_text = "\n".join(message["message"] for message in ntfy.messages)
    print_header("Events", "Measured")
    print_row("Outages", sum(publisher.outage_count for publisher in publishers))
    print_row("Staged events found", f"{len(first_alerts)} of {len(alerts_by_event)}")
    print_row("Other events", len(start_alerts) - sum(map(len, alerts_by_event)))
    print_row(
        "Alerts that are in the results",
        f"{sum(alert['id'] in stored_ids for alert in start_alerts)} of {len(start_alerts)}",
    )
    for name, times in (
        ("From first frame to alert", detection_delays),
        ("From alert to message", delivery_delays),
    ):
        print_row(name, f"median {statistics.median(times):.1f} s, at most {max(times):.1f} s")
    attachment_count = sum("attachment" in message for message in ntfy.messages)
    print_row("Messages", f"{len(ntfy.messages)}, {attachment_count} with an image")
    print_row(
        "Disconnect and reconnect messages",
        f"{message_text.count('is gone')}, {message_text.count('is back')}",
    )
    total_s = sum(result.duration_s for result in results)
    scored_fraction = sum(result.manifest.frame_count for result in results) / (FPS * total_s)
    print_row("Frames scored while connected", f"{scored_fraction:.2%}")
    total_bytes = sum(
        path.stat().st_size for path in (run_directory / "results").rglob("*") if path.is_file()
    )
    video_bytes = sum(path.stat().st_size for path in (run_directory / "results").rglob("*.mp4"))
    hourly_scale = 3600 / total_s / 1e6
    print_row(
        "Disk per camera-hour",
        f"{total_bytes * hourly_scale:.0f} MB, {video_bytes * hourly_scale:.0f} MB of it video",
    )


if __name__ == "__main__":
    main()
