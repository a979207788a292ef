"""Run calls in worker processes that exit with their parent, even if it is killed."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from typing import Any

from vadcli.errors import wrap_errors
from vadcli.progress import hide_progress

# Costs are in units of the time that scoring one byte of compressed video takes.
_MIN_COST_PER_WORKER = 15_000_000
"""A worker takes seconds to start, which less work than this does not amortize."""
_COST_PER_CLIP = 60_000
"""The fixed cost of opening a clip and writing its results."""
_COST_PER_SECOND = 2000
"""The cost of each second of video, even of a static scene that takes few bytes."""


def get_core_count() -> int:
    """Return the number of usable cores, within a container's CPU quota."""
    from joblib import cpu_count

    return int(cpu_count())


def estimate_scoring_cost(size_bytes: int, duration_s: float) -> int:
    return size_bytes + round(_COST_PER_SECOND * duration_s)


def choose_worker_count(costs: list[int]) -> int:
    """Return the number of workers that is worth starting for tasks with these `costs`."""
    total_cost = sum(costs) + _COST_PER_CLIP * len(costs)
    target_count = min(len(costs), total_cost // _MIN_COST_PER_WORKER)
    return min(get_core_count(), target_count) if target_count > 1 else 1


def choose_thread_count(worker_count: int) -> int:
    """Return the number of threads for each worker."""
    # With a single worker, os.cpu_count avoids importing joblib.
    core_count = get_core_count() // worker_count if worker_count > 1 else os.cpu_count() or 1
    # A decoder gains from one extra thread, because each of its threads waits for the previous one.
    return min(core_count + (core_count > 1), 8)


def map_in_workers[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int
) -> Iterator[R]:
    """Yield `function(item)` in the order of `items`. A `worker_count` of 1 uses this process."""
    if worker_count == 1:
        yield from map(function, items)
        return
    from joblib import Parallel, delayed
    from joblib.externals.loky import BrokenProcessPool

    # joblib's workers need no `if __name__ == "__main__"` in the caller's script.
    pool = Parallel(
        worker_count,
        return_as="generator",
        batch_size=1,
        max_nbytes=None,
        initializer=_initialize_worker,
        initargs=(_create_parent_liveness_pipe()[0],),
    )
    with wrap_errors("a worker died; run the same command again to resume", BrokenProcessPool):
        yield from pool(delayed(function)(item) for item in items)


@cache
def _create_parent_liveness_pipe() -> tuple[Any, Any]:
    """Return a pipe that is never written to, so that a read returns when this process exits."""
    return Pipe(duplex=False)


def _initialize_worker(liveness_pipe: Any) -> None:
    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            liveness_pipe.recv_bytes()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    hide_progress()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
