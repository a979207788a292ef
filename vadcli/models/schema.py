"""The JSON header of a model file in format 3. These names are the file format."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

FORMAT = 3
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Pixels = Annotated[int, Meta(gt=0, le=1 << 16)]
Rectangle = tuple[int, int, int, int]


class Record(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class CameraRecord(Record):
    source_size: tuple[Pixels, Pixels]
    fps: Positive
    step_s: Positive


class RoiRecord(Record):
    watch: list[Rectangle]
    ignore: list[Rectangle]
    skip: list[str]


class MethodRecord(Record):
    name: str
    settings: dict[str, Any]


class AppearanceRecord(Record):
    width: Pixels
    height: Pixels
    center_weight: Annotated[float, Meta(ge=0, le=1)]


class HistoryRecord(Record):
    events_per_day: Positive
    duration_s: NonNegative
    calibrated_s: NonNegative
    discarded_s: NonNegative
    min_thresholds: dict[str, Positive]
    baselines: dict[str, NonNegative]
    top_scores: dict[str, list[NonNegative]]
    ancestors: list[str]
    learned_ranges: list[tuple[float, float]]


class VideoHeader(Record, tag="video"):
    threshold: Positive
    camera: CameraRecord
    roi: RoiRecord
    method: MethodRecord | None
    appearance: AppearanceRecord | None
    thresholds: dict[
        Literal["motion", "appearance", "traffic", "hours", "camera"], dict[str, Positive]
    ]
    """The raw threshold of each group of each detector that the model has."""
    history: HistoryRecord
    needs_memory_bank: bool

    def __post_init__(self) -> None:
        if not self.thresholds:
            raise ValueError("`thresholds` must not be empty")
        for detector, field in (("motion", "method"), ("appearance", "appearance")):
            if detector in self.thresholds and getattr(self, field) is None:
                raise ValueError(f"`{field}` must not be null, since `thresholds` has {detector}")


class InputRecord(Record):
    channel_count: Literal[1, 3]
    side_length: Pixels
    class_count: int
    reference_class_count: int
    architecture_config: str


class ImageHeader(Record, tag="images"):
    threshold: Positive
    method: MethodRecord
    input: InputRecord
    baseline_score: float
    threshold_score: float
    classes: list[str]


Header = VideoHeader | ImageHeader
