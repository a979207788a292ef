"""Run tasks in this process, in local worker processes, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vadcli.errors import VadError, wrap_errors, wrap_unexpected_errors
from vadcli.heap import trim_heap
from vadcli.processes import choose_thread_count, choose_worker_count, map_in_workers
from vadcli.progress import hide_progress, track_progress
from vadcli.results.result import Result

Outcome = Result | VadError


class Task(NamedTuple):
    subject: Path
    """The path that error messages name."""
    cost: int
    """In the units of `estimate_scoring_cost`."""
    function: Callable[[int], Iterable[Outcome]]
    """Called with a thread count. Its paths must be absolute: a worker's directory may differ."""


class WorkerPool(NamedTuple):
    scheduler: str | None = None
    """The address of a Dask scheduler."""
    max_workers: int | None = None
    """The limit on local processes."""

    def run(self, tasks: Sequence[Task], description: str) -> Iterator[Outcome]:
        if not tasks:
            return iter(())
        outcomes_by_task = (
            _run_on_cluster(tasks, self.scheduler) if self.scheduler else self._run_locally(tasks)
        )
        return chain.from_iterable(
            track_progress(outcomes_by_task, description, "task", len(tasks))
        )

    def _run_locally(self, tasks: Sequence[Task]) -> Iterator[list[Outcome]]:
        worker_count = min(
            choose_worker_count([task.cost for task in tasks]), self.max_workers or len(tasks)
        )
        if worker_count > 1:  # longest first, so that the workers finish at about the same time
            tasks = sorted(tasks, key=lambda task: -task.cost)
        run_task = partial(_run_task, choose_thread_count(worker_count))
        return map_in_workers(run_task, tasks, worker_count)


def _run_task(thread_count: int, task: Task) -> list[Outcome]:
    """Errors are returned rather than raised, so that they cross processes as results do."""
    outcomes: list[Outcome] = []
    try:
        with wrap_unexpected_errors(task.subject):
            for outcome in task.function(thread_count):
                outcomes.append(outcome)
    except VadError as error:
        outcomes.append(error)
    trim_heap()
    return outcomes


def _run_on_cluster(tasks: Sequence[Task], address: str) -> Iterator[list[Outcome]]:
    """Workers write the results themselves, so all must see the same files at the same paths."""
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise VadError("--scheduler needs Dask: pip install distributed") from None

    with wrap_errors(f"the scheduler at {address}", ValueError):
        client = Client(address, timeout=10, set_as_default=False)
    with client:
        futures = [client.submit(partial(_run_remote_task, task), pure=False) for task in tasks]
        for task, future in zip(tasks, futures, strict=True):
            try:
                yield future.result()
            except KilledWorker:
                yield [VadError(f"{task.subject}: every worker that tried this clip died")]
            except Exception as error:  # a remote worker can raise any exception type
                yield [VadError(f"{task.subject}: failed on the cluster: {error!r}")]


def _run_remote_task(task: Task) -> list[Outcome]:
    hide_progress()
    return _run_task(1, task)
