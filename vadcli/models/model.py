"""A trained model of video or of still images, and its conversion to and from a file."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

from vadcli.arrays import Array, Box, Size
from vadcli.detectors import DETECTORS
from vadcli.detectors.appearance_model import AppearanceSettings
from vadcli.detectors.motion import MotionDetector, MotionSettings
from vadcli.detectors.protocol import Detector
from vadcli.errors import UsageError, wrap_errors
from vadcli.events.roi import RoiConfig
from vadcli.files import StrPath
from vadcli.images.calibration import Calibration
from vadcli.methods import METHODS
from vadcli.models.history import CalibrationHistory
from vadcli.models.schema import ImageHeader, VideoHeader
from vadcli.models.storage import ModelContents, read_model_file, write_model_file
from vadcli.models.tensor_names import add_prefix, select_by_prefix
from vadcli.preprocessing.backgrounds import BackgroundModel
from vadcli.preprocessing.sampling import CameraProfile
from vadcli.settings import Settings

if TYPE_CHECKING:
    from vadcli.networks.protocol import Method


@dataclass(frozen=True, eq=False)
class _StoredModel:
    threshold: float
    stored_id: str = field(default="", init=False)
    """The id of the file that it was read from. A modified copy has none."""

    @cached_property
    def id(self) -> str:
        return self.stored_id or self.to_contents().compute_id()

    def save(self, path: StrPath) -> str:
        """Return the id of the file."""
        return write_model_file(Path(path), self.to_contents())

    def to_contents(self) -> ModelContents:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class VideoModel(_StoredModel):
    camera: CameraProfile
    backgrounds: BackgroundModel = field(repr=False)
    detectors: dict[str, Detector] = field(repr=False)
    """In the order of `DETECTORS`."""
    roi: RoiConfig
    history: CalibrationHistory = field(default_factory=CalibrationHistory, repr=False)
    needs_memory_bank: bool = False
    """Whether it was trained in format 1, which had no appearance detector."""

    @property
    def motion(self) -> MotionDetector | None:
        """None for a camera with one frame per second or fewer."""
        detector = self.detectors.get("motion")
        return detector if isinstance(detector, MotionDetector) else None

    @property
    def device(self) -> str:
        return next(iter(self.detectors.values())).device

    @property
    def anomaly_types(self) -> tuple[str, ...]:
        return tuple(name for x in self.detectors.values() for name in x.anomaly_types)

    def to(self, device: str) -> Self:
        for detector in self.detectors.values():
            detector.to(device)
        return self

    def to_contents(self) -> ModelContents:
        tensors = add_prefix("backgrounds", self.backgrounds.arrays)
        tensors |= add_prefix("history", self.history.peaks)
        for name, detector in self.detectors.items():
            tensors |= add_prefix(name, detector.get_arrays())
        settings, appearance = (
            self.motion and self.motion.settings,
            self.detectors.get("appearance"),
        )
        record = {
            "threshold": self.threshold,
            "camera": self.camera,
            "roi": self.roi,
            "method": settings and {"name": settings.method, "settings": settings.options},
            "appearance": appearance and appearance.settings,
            "thresholds": {name: x.thresholds for name, x in self.detectors.items()},
            "history": self.history,
            "needs_memory_bank": self.needs_memory_bank,
        }
        return ModelContents(tensors, msgspec.convert(record, VideoHeader, from_attributes=True))

    @classmethod
    def from_contents(cls, tensors: dict[str, Array], header: VideoHeader) -> Self:
        size, roi = Size(*header.camera.source_size), header.roi
        camera = CameraProfile(size, header.camera.fps, header.camera.step_s)
        settings = {
            "motion": header.method and MotionSettings(header.method.name, header.method.settings),
            "appearance": header.appearance
            and AppearanceSettings(**msgspec.structs.asdict(header.appearance)),
        }
        detectors = {}
        for name, thresholds in header.thresholds.items():
            detector = DETECTORS[name](camera, select_by_prefix(name, tensors), settings.get(name))
            detector.thresholds = {group: thresholds[group] for group in detector.groups}
            detector.baselines = dict(header.history.baselines)
            detectors[name] = detector
        watch, ignore = (tuple(map(Box._make, boxes)) for boxes in (roi.watch, roi.ignore))
        peaks = select_by_prefix("history", tensors)
        return cls(
            threshold=header.threshold,
            camera=camera,
            backgrounds=BackgroundModel(**select_by_prefix("backgrounds", tensors)),
            detectors={name: detectors[name] for name in DETECTORS if name in detectors},
            roi=RoiConfig(size, watch, ignore, tuple(roi.skip)),
            history=CalibrationHistory(**msgspec.structs.asdict(header.history), peaks=peaks),
            needs_memory_bank=header.needs_memory_bank,
        )


@dataclass(frozen=True, eq=False)
class ImageModel(_StoredModel):
    method: str
    settings: Settings
    network: "Method" = field(repr=False)
    calibration: Calibration
    classes: tuple[str, ...] = ()

    def to(self, device: str) -> Self:
        self.network.to(device)
        return self

    def to_contents(self) -> ModelContents:
        weights = {name: v.cpu().numpy() for name, v in self.network.state_dict().items()}
        record = asdict(self.calibration) | {
            "threshold": self.threshold,
            "method": {"name": self.method, "settings": asdict(self.settings)},
            "input": self.network.input_spec,
            "classes": self.classes,
        }
        header = msgspec.convert(record, ImageHeader, from_attributes=True)
        return ModelContents(add_prefix("network", weights), header)

    @classmethod
    def from_contents(cls, tensors: dict[str, Array], header: ImageHeader) -> Self:
        import torch

        from vadcli.networks.protocol import InputSpec

        entry = METHODS[header.method.name]
        settings = entry.settings_class(**header.method.settings)
        input_spec = InputSpec(is_image_model=True, **msgspec.structs.asdict(header.input))
        network = entry.build_network(settings, input_spec)
        weights = select_by_prefix("network", tensors)
        network.load_state_dict({name: torch.from_numpy(v) for name, v in weights.items()})
        return cls(
            threshold=header.threshold,
            method=header.method.name,
            settings=settings,
            network=network.eval(),
            calibration=Calibration(header.baseline_score, header.threshold_score),
            classes=tuple(header.classes),
        )


Model = VideoModel | ImageModel


def load_model(path: StrPath) -> Model:
    (tensors, header), model_id = read_model_file(Path(path))
    # The checksum holds, so an unknown method, setting or tensor is from another release.
    subject = f"{path}: written by a newer vad; upgrade to use it"
    with wrap_errors(subject, KeyError, TypeError, RuntimeError, UsageError):
        model: Model = (
            VideoModel.from_contents(tensors, header)
            if isinstance(header, VideoHeader)
            else ImageModel.from_contents(tensors, header)
        )
    object.__setattr__(model, "stored_id", model_id)
    return model
