"""The stages that turn frames into detector outputs. Scoring and training both run them."""

from collections.abc import Iterable, Iterator, Mapping

from vadcli.detectors.appearance import AppearanceDetector
from vadcli.detectors.protocol import Detector, DetectorOutput, InferenceContext
from vadcli.preprocessing.backgrounds import BackgroundModel
from vadcli.preprocessing.frame_batch import FrameBatch
from vadcli.preprocessing.relighting import relight_color_images
from vadcli.preprocessing.sampling import CameraProfile, FrameSampler
from vadcli.preprocessing.state import State
from vadcli.preprocessing.timestamp_smoother import TimestampSmoother
from vadcli.video.frame import Frame

type Detectors = Mapping[str, Detector]
BATCH_SIZE = 64


def get_appearance_detector(detectors: Detectors) -> AppearanceDetector | None:
    detector = detectors.get("appearance")
    return detector if isinstance(detector, AppearanceDetector) else None


def create_sampler(
    state: State, camera: CameraProfile, detectors: Detectors, color_interval_s: float | None = None
) -> FrameSampler:
    appearance = get_appearance_detector(detectors)
    return FrameSampler(
        state,
        camera.working_size,
        camera.step_s,
        color_interval_s or camera.color_interval_s,
        appearance.color_size if appearance else None,
    )


def smooth_timestamps(frames: Iterable[Frame], state: State) -> Iterator[tuple[Frame, float]]:
    """Yield each frame with its capture time. No frame is held across the end of a file."""
    smoother = TimestampSmoother(state)
    for frame in frames:
        if frame.is_file_start:
            yield from smoother.flush()
        yield from smoother.add(frame)
    yield from smoother.flush()


def extract_features(
    detectors: Detectors, batch: FrameBatch, backgrounds: BackgroundModel | None
) -> FrameBatch:
    """Without `backgrounds`, as in training, images keep their illumination."""
    if not (appearance := get_appearance_detector(detectors)):
        return batch
    return appearance.extract_features(
        relight_color_images(batch, backgrounds) if backgrounds else batch
    )


def run_detectors(
    detectors: Detectors, batch: FrameBatch, states: dict[str, State], context: InferenceContext
) -> dict[str, DetectorOutput]:
    return {
        name: detector.score(batch, states.setdefault(name, {}), context)
        for name, detector in detectors.items()
    }
