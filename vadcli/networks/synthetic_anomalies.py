"""Synthesize anomalies from normal patches on the device, and augment both classes."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vadcli.networks.patch_dataset import PatchDataset
from vadcli.networks.protocol import InputSpec
from vadcli.networks.samples import Samples, decode_time_steps
from vadcli.networks.synthetic_objects import generate_objects
from vadcli.networks.synthetic_weather import generate_weather
from vadcli.networks.transforms import build_network_input
from vadcli.preprocessing.grid import PATCH

ANOMALY_FRACTIONS = (0.45, 0.15)
"""Fractions of accelerated and of rigidly translated anomalies. The rest are synthetic objects."""
_WEATHER_INTERVAL = 9
_GPU_BATCH_GROUP_SIZE = 101
"""Batches generated per call on a GPU. A prime spreads strided augmentations evenly over them."""
_FULL_AUGMENTATION_DURATION_S = 35
"""Illumination and position jitter weaken in inverse proportion to video longer than this."""
_MIN_FAST_SPEED = 1.8
"""The multiple of the typical speed above which a translated object is labeled as fast."""


class GaussianNoise:
    """Standard normal noise. On a CPU, slicing a precomputed buffer is far cheaper than `randn`."""

    def __init__(self) -> None:
        self._buffer = torch.randn(1 << 21)
        self._rng = _create_numpy_rng()

    def sample_like(self, values: Tensor) -> Tensor:
        if not values.is_cpu:
            return torch.randn_like(values)
        start = int(self._rng.integers(len(self._buffer) - values.numel()))
        return self._buffer[start : start + values.numel()].view(values.shape)


class AnomalySynthesizer:
    """Generates batches whose first half is normal and whose second half is anomalous."""

    def __init__(self, patches: PatchDataset) -> None:
        self._patches, self._device = patches, patches.device
        self._objects = torch.from_numpy(generate_objects(1000, _create_numpy_rng())).to(
            self._device
        )
        self._weather = torch.from_numpy(generate_weather(1000, _create_numpy_rng())).to(
            self._device
        )
        self._noise = GaussianNoise()
        self._jitter_strength = min(1, _FULL_AUGMENTATION_DURATION_S / patches.duration_s)

    def iterate_batches(
        self, batch_count: int, half_batch_size: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield network inputs, their contexts, and the `is_fast` labels of the anomalous half.

        A GPU generates a group of batches in the time that it takes for one.
        """
        group_size = 1 if self._device.type == "cpu" else _GPU_BATCH_GROUP_SIZE
        while batch_count > 0:
            (pixels, context), is_fast = self.generate_batch(group_size * half_batch_size)
            # A strided split gives each batch the same proportions of anomaly types.
            batches = (
                values.view(-1, group_size, *values.shape[1:]).transpose(0, 1)[:batch_count]
                for values in (build_network_input(pixels, InputSpec()), context, is_fast.float())
            )
            yield from zip(*batches, strict=True)
            batch_count -= group_size

    def generate_batch(self, half_batch_size: int) -> tuple[Samples, Tensor]:
        """Return the patches, and for each anomalous one whether speed is the reason."""
        patches = self._patches
        accelerated_count, translated_count = (
            round(half_batch_size * fraction * patches.has_motion) for fraction in ANOMALY_FRACTIONS
        )
        object_count = half_batch_size - accelerated_count - translated_count
        pixels, context = patches.sample(2 * half_batch_size - accelerated_count)

        speeds = self._sample_uniform(object_count, math.log(0.4), math.log(2.5)).exp()
        indices = torch.randint(len(self._objects), (object_count,), device=self._device)
        target = slice(half_batch_size, half_batch_size + object_count)
        time_steps, objects = decode_time_steps(context), self._objects.index_select(0, indices)
        self._paste_objects(pixels[target], time_steps[target], objects, speeds)
        is_fast = torch.zeros(object_count, dtype=torch.bool, device=self._device)
        if patches.has_motion:
            # A person who translates without limb motion resembles a person on wheels.
            foreground, background = patches.sample_moving_objects(translated_count)
            alpha = ((foreground - background).abs() - 8).div(12).clamp(0, 1)
            speeds = self._sample_uniform(translated_count, 1, 3)
            target = slice(half_batch_size + object_count, None)
            objects = torch.stack([foreground * alpha, alpha], 1)
            self._paste_objects(pixels[target], time_steps[target], objects, speeds)
            speedups = self._sample_uniform(accelerated_count, 1.75, 3.25)
            accelerated = patches.sample_accelerated(speedups)
            pixels = torch.cat([pixels, accelerated.pixels])
            context = torch.cat([context, accelerated.context])
            is_fast = torch.cat(
                [is_fast, speeds > _MIN_FAST_SPEED, is_fast.new_ones(accelerated_count)]
            )
        # Given exact positions, D would memorize the few objects seen in low-traffic regions.
        context[:, :2] += self._jitter_strength * torch.randn_like(context[:, :2])
        return Samples(self._augment_patches(pixels), context), is_fast

    def _sample_uniform(self, count: int, low: float, high: float) -> Tensor:
        return torch.empty(count, device=self._device).uniform_(low, high)

    def _paste_objects(
        self, pixels: Tensor, time_steps: Tensor, objects: Tensor, speeds: Tensor
    ) -> None:
        """Composite one moving object onto the three frames of each patch, in place.

        `objects` is (count, 2, side, side): premultiplied gray level and alpha. `speeds` are
        multiples of the typical speed.
        """
        count, side_length = len(objects), objects.shape[-1]
        heading = self._sample_uniform(count, 0, 2 * math.pi)
        # Cameras look down at an angle, which foreshortens vertical motion.
        velocity = torch.stack([heading.cos(), 0.6 * heading.sin()], 1)
        velocity = velocity * (speeds * self._patches.typical_speed)[:, None]
        start = self._sample_uniform(2 * count, -side_length / 8, side_length / 8).view(count, 1, 2)
        times = torch.stack([-time_steps[:, :1], 0 * time_steps[:, :1], time_steps[:, 1:]], 1)
        coordinates = torch.arange(PATCH, device=self._device) - (PATCH - 1) / 2
        grid = torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"), -1)
        grid = grid + (start + velocity[:, None] * times)[:, :, None, None]
        translated = functional.grid_sample(
            objects, grid.flatten(1, 2) * (2 / side_length), align_corners=False
        )
        gray, alpha = translated.view(count, 2, 3, PATCH, PATCH).unbind(1)
        pixels.mul_(1 - alpha).add_(gray)

    def _augment_patches(self, pixels: Tensor) -> Tensor:
        """Apply flips, weather, gain, offset and noise to both classes, so that D ignores them."""
        count, jitter = len(pixels), self._jitter_strength
        pixels[::2] = pixels[::2].flip(3)
        weather_patches = pixels[::_WEATHER_INTERVAL]
        indices = torch.randint(len(self._weather), (len(weather_patches),), device=self._device)
        weather_patches.addcmul_(255 - weather_patches, self._weather.index_select(0, indices))
        gain = self._sample_uniform(count, -1, 1).mul(0.2 + 0.3 * jitter).exp().view(-1, 1, 1, 1)
        offset = self._sample_uniform(count, -30 * jitter, 30 * jitter).view(-1, 1, 1, 1)
        pixels.mul_(gain).add_(offset)
        noise_sigma = self._sample_uniform(count, 0, 1).square().mul(4).view(-1, 1, 1, 1)
        return pixels.addcmul_(self._noise.sample_like(pixels), noise_sigma)


def _create_numpy_rng() -> np.random.Generator:
    """Return a generator that is seeded from torch's global generator."""
    return np.random.default_rng(int(torch.randint(1 << 31, ())))
