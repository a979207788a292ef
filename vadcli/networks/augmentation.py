"""Augment normal video with camera shake and heavy compression.

No filter reproduces how compression smears moving limbs, so a real H.264 encoder is used.
"""

from collections.abc import Sequence
from fractions import Fraction

import av
import cv2
import numpy as np

from vadcli.arrays import Array
from vadcli.video.frame import get_planes


def degrade_frames(images: Sequence[Array], fps: float, rng: np.random.Generator) -> list[Array]:
    """Return the uint8 (height, width) `images` after random jitter and an H.264 round trip."""
    height, width = images[0].shape
    max_shift = rng.choice([0, 0, 1.0])
    crf = rng.integers(18, 30) if max_shift else rng.integers(31, 39)
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    encoder.width, encoder.height, encoder.pix_fmt = width, height, "gray"
    encoder.time_base, encoder.framerate = Fraction(1, round(fps)), Fraction(round(fps))
    encoder.options = {"crf": str(crf), "preset": "veryfast", "g": str(rng.integers(10, 50))}
    encoder.options |= {"x264-params": "cpu-independent=1"}  # else its output varies with AVX-512
    encoder.thread_count = decoder.thread_count = 1
    packets = []
    for index, image in enumerate(images):
        transform = np.column_stack([np.eye(2), rng.uniform(-max_shift, max_shift, 2)])
        shifted = cv2.warpAffine(image, transform, (width, height), borderMode=cv2.BORDER_REPLICATE)
        frame = av.VideoFrame.from_ndarray(np.asarray(shifted, np.uint8), "gray")
        frame.pts = index
        packets += encoder.encode(frame)
    frames = (
        frame
        for packet in (*packets, *encoder.encode(None), None)
        for frame in decoder.decode(packet)
    )
    return [get_planes(frame)[0].copy() for frame in frames]
