"""Build the engine's inputs from arrays, without encoding a video."""

import math

import cv2
import numpy as np

from vadcli.arrays import Size
from vadcli.preprocessing.grid import downsample_to_cells
from vadcli.preprocessing.preprocessor import preprocess_samples
from vadcli.preprocessing.sampling import CameraProfile, Sample
from vadcli.video.frame import Frame, to_video_frame

CAMERA = CameraProfile(Size(240, 180), fps=5, step_s=0.2)


def make_frames(images, fps=10, first_index=0):
    return [
        Frame(index, index / fps, to_video_frame(image))
        for index, image in enumerate(images, first_index)
    ]


def make_batch(images, start_s=0.0):
    """Return an unregistered batch with one sample per grayscale image, 0.2 s apart."""
    samples = [
        Sample(
            frame=index,
            time=start_s + index * CAMERA.step_s,
            step_s=CAMERA.step_s if index else math.inf,
            image=image,
            cells=downsample_to_cells(image),
            color_image=None,
        )
        for index, image in enumerate(images)
    ]
    return preprocess_samples(samples, {}, CAMERA, None)


def shift_images(images, right, down):
    matrix = np.array([[1.0, 0, right], [0, 1, down]])
    return [
        cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REFLECT)
        for image in images
    ]
