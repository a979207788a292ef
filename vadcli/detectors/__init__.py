"""Each detector learns one property of normal video, and scores how far new video departs."""

from vadcli.detectors.appearance import AppearanceDetector
from vadcli.detectors.motion import MotionDetector
from vadcli.detectors.motion_pattern import MotionPatternDetector
from vadcli.detectors.protocol import Detector
from vadcli.detectors.tamper import TamperDetector
from vadcli.detectors.time_of_day import TimeOfDayDetector

DETECTORS: dict[str, type[Detector]] = {
    "motion": MotionDetector,
    "appearance": AppearanceDetector,
    "traffic": MotionPatternDetector,
    "hours": TimeOfDayDetector,
    "camera": TamperDetector,
}
"""By the prefix of their tensors in a model file, in the order in which they are fitted."""
