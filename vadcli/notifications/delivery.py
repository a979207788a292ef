"""Deliver from a thread per receiver, so that a slow one blocks neither scoring nor the others."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence

from vadcli.errors import VadError

log = logging.getLogger(__name__)
_MAX_QUEUE_SIZE = 1000
_CLOSE_TIMEOUT_S = 2


class DeliveryQueue[T]:
    def __init__(
        self, name: str, deliver: Callable[[T], None], retry_delays_s: Sequence[float]
    ) -> None:
        """If `deliver` raises a VadError, it is retried after each of `retry_delays_s`."""
        self._name, self._deliver, self._delays_s = name, deliver, (0, *retry_delays_s)
        self._items: queue.SimpleQueue[T | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver_items, daemon=True)
        self._thread.start()

    def send(self, item: T) -> None:
        if self._items.qsize() < _MAX_QUEUE_SIZE:
            self._items.put(item)
        else:
            log.warning("%s: the delivery queue is full; an alert was dropped", self._name)

    def close(self) -> None:
        self._items.put(None)
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            log.warning("%s: the last alerts may not have been delivered", self._name)

    def _deliver_items(self) -> None:
        max_attempts = len(self._delays_s)
        while (item := self._items.get()) is not None:
            for attempt, delay_s in enumerate(self._delays_s, 1):
                time.sleep(delay_s)
                try:
                    self._deliver(item)
                    break
                except VadError as error:
                    log.warning(
                        "%s, attempt %d of %d: %s", self._name, attempt, max_attempts, error
                    )
