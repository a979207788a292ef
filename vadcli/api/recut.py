"""Recompute events from stored scores, without the model or torch."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vadcli.api.camera_settings import EventOptions, EventSettings, save_options
from vadcli.api.error_collector import ErrorCollector
from vadcli.api.postprocessing import PostprocessingPipeline
from vadcli.api.render import RenderOptions
from vadcli.api.workers import WorkerPool
from vadcli.errors import VadError
from vadcli.events.roi import Zone
from vadcli.files import StrPath
from vadcli.results.manifest import Manifest
from vadcli.results.result import Result, load_results
from vadcli.results.store import get_root_and_name
from vadcli.settings import DEFAULT_RESULTS, validate_rule_overrides

log = logging.getLogger(__name__)


def recut(
    results: StrPath = DEFAULT_RESULTS,
    *,
    threshold: float | None = None,
    min_length: float | None = None,
    merge_gap: float | None = None,
    padding: float | None = None,
    watch: Sequence[Zone] | None = None,
    ignore: Sequence[Zone] | None = None,
    skip: Sequence[str] | None = None,
    clips: bool = False,
) -> list[Result]:
    """Apply the provided settings to every result, and render its videos again.

    The settings are saved for each result's camera, so that later `score` calls use them too.
    """
    rules = validate_rule_overrides(threshold, min_length, merge_gap, padding)
    options, errors = EventOptions(rules, watch, ignore, skip), ErrorCollector()
    stored_results = load_results(results, errors)
    updates = []
    manifests_by_root: dict[Path, dict[str, Manifest]] = {}
    for result in stored_results:
        manifest = result.manifest
        settings = options.apply(EventSettings.from_manifest(manifest), manifest.is_image_set)
        updates.append((replace(result, is_reused=True), settings.to_manifest_fields()))
        root, _ = get_root_and_name(result.folder, manifest, result.search_root)
        manifests_by_root.setdefault(root, {})[result.camera] = manifest
    for root, manifests in manifests_by_root.items():
        save_options(root, manifests, options)

    pipeline = PostprocessingPipeline(WorkerPool(), errors)
    pipeline.update_tables(updates)
    pipeline.join_events()
    pipeline.render_media(lambda result: RenderOptions.from_result(result, clips))
    return errors.raise_if_failed(
        [updated for result in stored_results if (updated := pipeline[result.folder])]
    )


def render_event_videos(results: Sequence[Result]) -> list[Result]:
    """Return `results` after rendering a video of each event whose source still exists."""
    errors: list[VadError] = []
    pipeline = PostprocessingPipeline(WorkerPool(), errors)
    pipeline.add(results)
    pipeline.render_media(lambda result: RenderOptions.from_result(result, clips=True))
    for error in errors:
        log.warning("%s, so its events have no videos of their own", error)
    return [pipeline[result.folder] or result for result in results]
