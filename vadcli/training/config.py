"""The inputs and the outcome of training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vadcli.arrays import Array
from vadcli.models.model import Model
from vadcli.settings import Settings


@dataclass(frozen=True)
class TrainingConfig:
    method: str
    settings: Settings
    threshold: float
    seed: int
    device: str


@dataclass(frozen=True)
class Outlier:
    """An interval of the normal video that was clearly anomalous, and was excluded."""

    path: Path
    start_s: float
    end_s: float


@dataclass(frozen=True)
class FitResult:
    model: Model
    input_size: float
    """The seconds of normal video, or the number of images."""
    held_out_size: float = 0
    """How much of that was scored in cross-validation."""
    anomalous_fraction: float | None = None
    """The fraction of that which reaches the threshold."""
    active_s: float = 0
    """The seconds in which something moved."""
    events_per_day: float | None = None
    """The event rate of the held-out video, if there were hours of it."""
    outliers: Sequence[Outlier] = ()
    reconstructions: tuple[Array, Array] | None = None
    """Normal samples and their reconstructions, if the method shows them."""
