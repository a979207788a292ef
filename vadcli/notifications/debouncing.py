"""Combine a burst of notifications into one message. Times are monotonic seconds."""

import math
from dataclasses import dataclass, field
from datetime import datetime

from vadcli.notifications.messages import Notification

BATCH_WINDOW_S = 1.0
"""The delay before a message is sent, during which notifications of all cameras are added to it."""
REPEAT_WINDOW_S = 30.0
"""A notification within this time of one with the same camera and description is a repeat."""
REMINDER_INTERVAL_S = 300.0


@dataclass
class _Burst:
    started_at: float
    notified_at: float
    """When its latest message was queued."""
    updated_at: float
    """When `latest` was added."""
    latest: Notification
    repeats: list[Notification] = field(default_factory=list)


class NotificationDebouncer:
    def __init__(self) -> None:
        self._bursts: dict[tuple[str, str], _Burst] = {}
        self._batch: list[Notification] = []
        self._send_at = math.inf

    def add(self, notification: Notification, now: float) -> None:
        key = notification.camera, notification.description
        burst = self._bursts.get(key)
        if (
            burst
            and now - burst.notified_at > BATCH_WINDOW_S
            and _is_repeat(notification, burst.latest)
        ):
            burst.repeats.append(notification)
            burst.updated_at, burst.latest = now, notification
        else:
            self._add_to_batch([notification], now)
            self._bursts[key] = _Burst(now, now, now, notification, burst.repeats if burst else [])

    def pop_due(self, now: float) -> list[Notification]:
        """Return the notifications to send as one message. `now=math.inf` flushes all of them."""
        for key, burst in list(self._bursts.items()):
            has_ended = now - burst.updated_at >= REPEAT_WINDOW_S
            if has_ended or now - burst.notified_at >= REMINDER_INTERVAL_S:
                # The first message covers a short burst; only a long one needs a summary.
                if burst.repeats and burst.updated_at - burst.started_at >= REPEAT_WINDOW_S:
                    self._add_to_batch(burst.repeats, now)
                burst.notified_at, burst.repeats = now, []
            if has_ended:
                del self._bursts[key]
        if now < self._send_at:
            return []
        batch, self._batch, self._send_at = self._batch, [], math.inf
        return batch

    def _add_to_batch(self, notifications: list[Notification], now: float) -> None:
        self._batch += notifications
        self._send_at = min(self._send_at, now + BATCH_WINDOW_S)


def _is_repeat(current: Notification, previous: Notification) -> bool:
    """Compare event times, because recorded events that are hours apart can arrive together."""
    if not (isinstance(current.time, datetime) and isinstance(previous.time, datetime)):
        return False
    return abs((current.time - previous.time).total_seconds()) < REPEAT_WINDOW_S
