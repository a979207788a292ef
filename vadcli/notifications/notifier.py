"""Combine the notifications of all cameras into messages, and pass them to every sender."""

import logging
import math
import threading
import time
from collections.abc import Sequence

from vadcli.notifications.debouncing import NotificationDebouncer
from vadcli.notifications.delivery import DeliveryQueue
from vadcli.notifications.heartbeats import HeartbeatMonitor
from vadcli.notifications.messages import Message, Notification, build_message

log = logging.getLogger(__name__)
_POLL_INTERVAL_S = 0.1


class Notifier:
    """All public methods are thread-safe."""

    def __init__(self, senders: Sequence[DeliveryQueue[Message]]) -> None:
        self._senders = senders
        self._debouncer, self._monitor = NotificationDebouncer(), HeartbeatMonitor()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._poll_until_closed, daemon=True)
        self._thread.start()

    def enqueue_notifications(self, *notifications: Notification) -> None:
        with self._lock:
            for notification in notifications:
                self._debouncer.add(notification, time.monotonic())

    def record_heartbeat(self, camera: str, interval_s: float = 0.0) -> None:
        """`interval_s` is the expected time until the camera's next heartbeat."""
        with self._lock:
            self._monitor.record_heartbeat(camera, time.monotonic(), interval_s)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._send_due(math.inf)

    def _poll_until_closed(self) -> None:
        while not self._closed.wait(_POLL_INTERVAL_S):
            with self._lock:
                transitions = self._monitor.poll_transitions(time.monotonic())
            for transition in transitions:
                log.warning("%s", build_message([transition]).body)
            self.enqueue_notifications(*transitions)
            self._send_due(time.monotonic())

    def _send_due(self, now: float) -> None:
        with self._lock:
            notifications = self._debouncer.pop_due(now)
        if notifications:
            for sender in self._senders:
                sender.send(build_message(notifications))
