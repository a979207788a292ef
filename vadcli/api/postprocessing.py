"""The stages that follow scoring: rewriting CSV files, joining events and rendering."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vadcli.api.render import RenderOptions, create_render_tasks
from vadcli.api.tabulate import join_results, rewrite_tables
from vadcli.api.workers import Outcome, Task, WorkerPool
from vadcli.errors import VadError
from vadcli.results.manifest import EVENTS
from vadcli.results.result import Result

log = logging.getLogger(__name__)


class PostprocessingPipeline:
    """Holds the latest state of each result. One whose CSV files cannot be written is dropped."""

    def __init__(self, pool: WorkerPool, failures: list[VadError]) -> None:
        self._pool, self._failures = pool, failures
        self._results: dict[Path, Result] = {}

    def __getitem__(self, directory: Path) -> Result | None:
        result = self._results.get(directory.absolute())
        if result and result.folder != directory:
            return replace(result, folder=directory)
        return result

    def iterate_results(self, root: Path) -> Iterator[Result]:
        """Yield all results, with relative directories if their parent `root` is relative."""
        for result in self._results.values():
            if result.folder.is_absolute() and not root.is_absolute():
                yield replace(result, folder=root / result.folder.relative_to(root.absolute()))
            else:
                yield result

    def add(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if isinstance(outcome, VadError):
                self._failures.append(outcome)
            else:
                self._results[outcome.folder.absolute()] = outcome

    def update_tables(self, updates: Iterable[tuple[Result, dict[str, Any]]]) -> None:
        """Add stored results, each with the changes to apply to its manifest."""
        tasks = []
        for result, changes in updates:
            manifest = result.manifest
            is_complete = manifest.is_image_set or result.has_intact_file(EVENTS)
            if is_complete and replace(manifest, **changes) == manifest:
                self.add([result])
            else:
                absolute_result = replace(result, folder=result.folder.absolute())
                tasks.append(
                    Task(result.folder, 0, partial(rewrite_tables, absolute_result, changes))
                )
        self.add(self._pool.run(tasks, "Events"))

    def join_events(self) -> None:
        self.add(list(join_results(self._results.values())))

    def render_media(self, get_options: Callable[[Result], RenderOptions]) -> None:
        tasks = create_render_tasks(self._results.values(), get_options)
        for outcome in self._pool.run(tasks, "Drawing"):
            if isinstance(outcome, Result):
                if outcome.render_warning:
                    log.warning("%s", outcome.render_warning)
                outcome = replace(self._results[outcome.folder], manifest=outcome.manifest)
            self.add([outcome])
