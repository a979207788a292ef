"""Run iterators in background threads, so that producers overlap with their consumers."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

_SENTINEL = object()


@contextmanager
def prefetch[T](items: Iterable[T], depth: int) -> Iterator[Iterator[T]]:
    """Iterate `items` in a thread, up to `depth` items ahead. Exiting the context joins it."""
    buffer: queue.Queue[Any] = queue.Queue(depth)
    stop = threading.Event()

    def produce() -> None:
        try:
            iterator = iter(items)
            item: object = None
            while item is not _SENTINEL and not stop.is_set():
                buffer.put(item := next(iterator, _SENTINEL))
        except BaseException as error:
            buffer.put(error)

    def consume() -> Iterator[T]:
        while (item := buffer.get()) is not _SENTINEL:
            if isinstance(item, BaseException):
                raise item
            yield item

    thread = threading.Thread(target=produce, daemon=True)
    try:
        # Ctrl-C may interrupt this call, and Python aborts if it exits while the thread runs.
        thread.start()
        yield consume()
    finally:
        stop.set()
        while thread.is_alive():
            with suppress(queue.Empty):
                buffer.get_nowait()
            thread.join(0.001)


@contextmanager
def map_prefetched[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int
) -> Iterator[Iterator[R]]:
    """Like `map`, but one thread iterates `items` and `threads` threads run `function`."""
    with (
        ThreadPoolExecutor(threads) as pool,
        prefetch((pool.submit(function, item) for item in items), threads) as futures,
    ):
        yield (future.result() for future in futures)
