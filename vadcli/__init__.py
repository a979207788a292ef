"""Learn what a fixed camera normally sees, and find everything else.

import vadcli

vadcli.train("normal/")
for result in vadcli.score("clip.avi"):
    print(result.events)
print(vadcli.evaluate("labels/").frame_auc)
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vadcli.api.evaluate import evaluate
    from vadcli.api.frame_scorer import FrameScore, FrameScorer
    from vadcli.api.recut import recut
    from vadcli.api.report import write_report
    from vadcli.api.score import score
    from vadcli.api.train import Training, train
    from vadcli.api.update import update
    from vadcli.api.watch import watch, watch_site
    from vadcli.errors import IncompleteError, UsageError, VadError
    from vadcli.evaluation.summary import Evaluation
    from vadcli.events.tracks import Event
    from vadcli.results.result import Result, load_results

__all__ = [
    "Evaluation",
    "Event",
    "FrameScore",
    "FrameScorer",
    "IncompleteError",
    "Result",
    "Training",
    "UsageError",
    "VadError",
    "evaluate",
    "load_results",
    "recut",
    "score",
    "train",
    "update",
    "watch",
    "watch_site",
    "write_report",
]

# Names are imported lazily because most of them import torch, which takes seconds.
_EXPORTS_BY_MODULE = {
    "errors": ("IncompleteError", "UsageError", "VadError"),
    "evaluation.summary": ("Evaluation",),
    "api.evaluate": ("evaluate",),
    "api.frame_scorer": ("FrameScore", "FrameScorer"),
    "api.recut": ("recut",),
    "api.report": ("write_report",),
    "api.score": ("score",),
    "api.train": ("Training", "train"),
    "api.update": ("update",),
    "api.watch": ("watch", "watch_site"),
    "events.tracks": ("Event",),
    "results.result": ("Result", "load_results"),
}


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
