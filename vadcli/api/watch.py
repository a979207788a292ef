"""Watch one camera or a whole site, and yield an alert when each event starts and ends."""

import atexit
import errno
import logging
import math
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from vadcli.api.error_collector import ErrorCollector
from vadcli.api.score import warn_if_no_memory_bank
from vadcli.api.watch_directory import watch_directory
from vadcli.errors import UsageError, VadError, wrap_unexpected_errors
from vadcli.events.roi import Zone
from vadcli.files import StrPath
from vadcli.heap import trim_heap_periodically
from vadcli.live.alerts import Alert, OutputSinks
from vadcli.live.camera import (
    CameraConfig,
    create_output_directory,
    is_recorder_directory,
    load_video_model,
)
from vadcli.live.retention import check_keep_days, delete_expired_results, get_retention_cutoff
from vadcli.live.site import SiteConfig, read_site
from vadcli.live.stream import watch_stream
from vadcli.live.threads import run_in_background
from vadcli.networks.devices import find_devices
from vadcli.networks.thread_limits import limit_to_one_thread
from vadcli.notifications.notifier import Notifier
from vadcli.notifications.services import AppriseSender
from vadcli.notifications.webhook import Webhook
from vadcli.settings import DEFAULT_DEVICE, DEFAULT_MODEL, DEFAULT_RESULTS, EventRules
from vadcli.text import redact_url
from vadcli.video.urls import escape_url_password, is_stream

log = logging.getLogger(__name__)
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RESTART_DELAY_S = 10
_RETENTION_INTERVAL_S = 3600
_MAX_BATCH_DURATION_S = 0.8
"""The batch size grows with the number of cameras, up to this duration of video."""


def watch(
    source: StrPath,
    model: StrPath = DEFAULT_MODEL,
    out: StrPath = DEFAULT_RESULTS,
    *,
    camera: str | None = None,
    notify: str | Sequence[str] = (),
    webhook: str | None = None,
    keep_days: float | None = None,
    insecure: bool = False,
    utc: bool = False,
    exclude: Sequence[str] = (),
    threshold: float | None = None,
    min_length: float = EventRules.min_length,
    merge_gap: float = EventRules.merge_gap,
    padding: float = EventRules.padding,
    watch: Sequence[Zone] | None = None,
    ignore: Sequence[Zone] | None = None,
    skip: Sequence[str] | None = None,
    device: str = DEFAULT_DEVICE,
    stop: threading.Event | None = None,
) -> Iterator[Alert]:
    """Yield an alert when each event starts and ends, until `stop` is set or a file ends.

    `camera` is the camera's name in results and messages. `notify` takes Apprise URLs.
    If `insecure`, the camera's TLS certificate is not verified. `utc` and `exclude` are as for
    `score`, and apply only to a recorder's directory.
    """
    source, video_model = escape_url_password(os.fspath(source)), load_video_model(model)
    is_path = not is_stream(source) and Path(source).exists()
    redacted_source = source if is_path else redact_url(source)
    threshold = video_model.threshold if threshold is None else threshold
    config = CameraConfig(
        name=camera or redacted_source.partition("://")[2] or Path(redacted_source).absolute().stem,
        source=source,
        redacted_source=redacted_source,
        log_name=redacted_source,
        model_path=Path(model),
        model=video_model,
        roi=video_model.roi.with_overrides(watch, ignore, skip),
        rules=EventRules(threshold, min_length, merge_gap, padding),
        insecure=insecure,
        is_directory=is_recorder_directory(source, redacted_source),
        utc=utc,
        exclude=_to_list(exclude),
    )
    if (utc or exclude) and not config.is_directory:
        raise UsageError("--utc and --exclude apply only if SOURCE is a recorder's directory")
    site = SiteConfig([config], Path(out), _to_list(notify), webhook, keep_days, device)
    if config.is_directory:
        yield from _run_cameras(
            site, stop, partial(_watch_with_restarts, failures=ErrorCollector())
        )
    else:
        yield from _run_cameras(site, stop, partial(_watch_camera, retry_on_startup=False))


def watch_site(
    site: StrPath,
    out: StrPath | None = None,
    *,
    notify: str | Sequence[str] = (),
    webhook: str | None = None,
    keep_days: float | None = None,
    device: str | None = None,
    stop: threading.Event | None = None,
) -> Iterator[Alert]:
    """Like `watch`, for all cameras of a site file.

    `notify` extends the file's list, and the other options override its values. A camera that
    fails is restarted. If a video file cannot be played, `IncompleteError` is raised after the
    other cameras have finished.
    """
    config, failures = read_site(Path(site), Path(out) if out else None), ErrorCollector()
    config = replace(
        config,
        notify=[*config.notify, *_to_list(notify)],
        webhook=webhook or config.webhook,
        keep_days=config.keep_days if keep_days is None else keep_days,
        device=device or config.device,
    )
    yield from _run_cameras(config, stop, partial(_watch_with_restarts, failures=failures))
    failures.raise_if_failed(None)


def _to_list(values: str | Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _run_cameras(
    site: SiteConfig,
    stop: threading.Event | None,
    watch_camera: Callable[[CameraConfig, SiteConfig, OutputSinks], None],
) -> Generator[Alert, None, None]:
    """Run `watch_camera` in one thread per camera. Open events are ended on every exit path."""
    check_keep_days(site.keep_days)
    device = find_devices(site.device)[0]
    alerts: queue.SimpleQueue[Alert] = queue.SimpleQueue()
    with ExitStack() as stack:
        sinks = _open_sinks(site, alerts, stack)
        for camera in site.cameras:
            warn_if_no_memory_bank(camera.model_path, camera.model)
            camera.model.to(device)
            _create_directory_unless_disk_full(site.out / camera.output_subdirectory)
        for camera in site.cameras:
            sinks.notifier.record_heartbeat(camera.name)  # only here: a retry is not a heartbeat
            directory = site.out / camera.output_subdirectory
            log.info(
                "Watching %s with %s; results go to %s.",
                camera.log_name,
                camera.model_path,
                directory,
            )
        stack.enter_context(limit_to_one_thread())
        run_in_background(trim_heap_periodically, sinks.stop)
        retention_future = run_in_background(_enforce_retention, site, sinks.stop)
        futures = [run_in_background(watch_camera, camera, site, sinks) for camera in site.cameras]

        def stop_and_drain() -> Iterator[Alert]:
            sinks.stop.set()
            wait([*futures, retention_future])
            return (alerts.get() for _ in range(alerts.qsize()))

        stack.callback(stop_and_drain)
        atexit.register(stack.close)  # a program may exit without closing this generator
        stack.callback(atexit.unregister, stack.close)
        try:
            while not (stop and stop.is_set()) and not all(map(Future.done, futures)):
                with suppress(queue.Empty):
                    yield alerts.get(timeout=0.1)
        except KeyboardInterrupt:
            yield from stop_and_drain()
            raise
        yield from stop_and_drain()
        for future in futures:
            future.result()


def _open_sinks(
    site: SiteConfig, alerts: queue.SimpleQueue[Alert], stack: ExitStack
) -> OutputSinks:
    webhook = stack.enter_context(closing(Webhook(site.webhook))) if site.webhook else None
    senders = []
    for ordinal, url in enumerate(site.notify, 1):
        try:
            senders.append(stack.enter_context(closing(AppriseSender(url, ordinal))))
        except UsageError as error:
            raise UsageError(f"--notify: {error}") from None

    def emit_alert(alert: Alert) -> None:
        if webhook:
            webhook.send(dict(alert))
        alerts.put(alert)

    notifier = stack.enter_context(closing(Notifier(senders)))
    return OutputSinks(site.out, emit_alert, notifier, threading.Event())


def _create_directory_unless_disk_full(directory: Path) -> None:
    try:
        create_output_directory(directory)
    except VadError as error:
        if getattr(error.__cause__, "errno", None) not in _DISK_FULL_ERRNOS:
            raise
        log.warning("%s; no event video is saved until there is free disk space", error)


def _watch_camera(
    camera: CameraConfig, site: SiteConfig, sinks: OutputSinks, retry_on_startup: bool
) -> None:
    if camera.is_directory:
        watch_directory(camera, sinks, site.keep_days, site.device)
    else:
        max_batch_size = math.ceil(_MAX_BATCH_DURATION_S / camera.model.camera.step_s)
        watch_stream(camera, sinks, retry_on_startup, min(len(site.cameras), max_batch_size))
    # A file that has ended must not be reported as offline.
    sinks.notifier.record_heartbeat(camera.name, interval_s=math.inf)


def _watch_with_restarts(
    camera: CameraConfig, site: SiteConfig, sinks: OutputSinks, failures: ErrorCollector
) -> None:
    """Restart the camera after any error, which therefore does not affect other cameras."""
    logged_cause, is_live = "", is_stream(camera.source) or camera.is_directory
    while not sinks.stop.is_set():
        try:
            with wrap_unexpected_errors(camera.log_name):
                return _watch_camera(camera, site, sinks, retry_on_startup=True)
        except VadError as error:
            prefix = f"{camera.log_name}: "
            cause = prefix + str(error).removeprefix(prefix)
            if not is_live:
                return failures.append(VadError(cause))
            if cause != logged_cause:
                log.warning("%s; retrying indefinitely", logged_cause := cause)
        sinks.stop.wait(_RESTART_DELAY_S)


def _enforce_retention(site: SiteConfig, stop: threading.Event) -> None:
    while keep_days := site.keep_days:
        for camera in site.cameras:
            try:
                with wrap_unexpected_errors(directory := site.out / camera.output_subdirectory):
                    delete_expired_results(get_retention_cutoff(keep_days), directory)
            except VadError as error:
                log.warning("%s: expired results were not deleted: %s", camera.log_name, error)
        if stop.wait(min(_RETENTION_INTERVAL_S, keep_days * 86_400)):
            return
