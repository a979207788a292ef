"""vad watch"""

import json
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from vadcli.cli import options
from vadcli.settings import format_option_name

_SITE_WIDE_OPTIONS = {"out", "notify", "webhook", "keep_days", "device"}


@click.command()
@click.argument("source", type=options.PATH, required=False)
@click.option(
    "--site", type=options.PATH, metavar="FILE", help="Watch all cameras in this TOML file."
)
@options.add_model_option("The model to score with.")
@options.add_results_option("--out", "Where results and the video of each event are saved.")
@click.option("--camera", metavar="NAME", help="The camera's name in results and notifications.")
@click.option(
    "--notify",
    multiple=True,
    metavar="ADDRESS",
    help="Send a notification with an image to this Apprise URL. It can be repeated.",
)
@click.option("--webhook", metavar="URL", help="Also POST each JSON line to this URL.")
@click.option(
    "--keep-days",
    type=float,
    metavar="DAYS",
    help="Delete the camera's older results, except events marked real.  [default: keep all]",
)
@click.option("--insecure", is_flag=True, help="Accept any TLS certificate from the camera.")
@options.add_utc_option
@options.add_exclude_option
@options.add_event_rule_options({"threshold": "the model's"})
@options.add_roi_options
@options.add_device_option
def watch(source: str | None, site: str | None, **parameters: Any) -> None:
    """Watch live cameras, and report events as they happen.

    A line of JSON is printed when an event starts and when it ends. SOURCE is an RTSP, HTTP or HLS
    URL, a webcam index, a directory that a recorder writes to, or a file to play in real time.

    Other users of this machine can read command lines. Put URLs that hold a password or token in a
    site file, where ${NAME} is read from the environment. Anyone who knows a public ntfy topic can
    see its images, so use a long random name.

    \b
    Examples:
      vad watch recordings/yard
      vad watch --site site.toml

    \b
    site.toml:
      notify = ["ntfys://ntfy.sh/${NTFY_TOPIC}"]
      [cameras.gate]
      source = "rtsp://viewer:${GATE_PASSWORD}@gate.local/stream"
      model = "models/gate.safetensors"
    """
    provided = options.select_provided(parameters)
    if bool(source) == bool(site):
        raise click.UsageError("Give either a SOURCE or --site FILE.")
    if site and (camera_options := sorted(provided.keys() - _SITE_WIDE_OPTIONS)):
        raise click.UsageError(
            f"With --site, {format_option_name(camera_options[0])} is set in the file."
        )
    with _handle_stop_signals() as stop:
        import vadcli

        watch_function = vadcli.watch_site if site else vadcli.watch
        for alert in watch_function(site or source or "", stop=stop, **provided):
            click.echo(json.dumps(alert))


@contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM and Ctrl-C set, so that ongoing events can be saved.

    A second Ctrl-C terminates the process immediately.
    """
    stop, interrupted = threading.Event(), threading.Event()

    def handle_signal(signal_number: int, _: object) -> None:
        stop.set()
        if signal_number == signal.SIGINT:
            interrupted.set()
            signal.signal(signal_number, signal.SIG_DFL)

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if interrupted.is_set():
        raise KeyboardInterrupt
