"""Assign ids and wall-clock start times to events."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from vadcli.events.tracks import Event
from vadcli.results.manifest import Manifest


def assign_event_ids_and_times(events: Iterable[Event], manifest: Manifest) -> list[Event]:
    """Existing ids are kept. A new id depends only on the event's start, so it is stable."""
    start_counts, identified_events = Counter[int](), []
    for event in events:
        start_counts[event.start_frame] += 1
        key = manifest.camera, manifest.clip, event.start_frame, start_counts[event.start_frame]
        event_id = event.id or "ev-" + hashlib.sha256(ascii(key).encode()).hexdigest()[:10]
        start_time = manifest.get_clock_time(event.start_s)
        identified_events.append(replace(event, start_time=start_time, id=event_id))
    return identified_events
