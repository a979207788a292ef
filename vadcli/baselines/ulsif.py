"""The density ratio of normal to unlabeled data, by a CNN: Nam and Sugiyama, IEICE 2015.

A flexible network overfits this loss, so the ratio is bounded, and the loss has the
non-negative correction of Kato and Teshima, ICML 2021.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.methods import UlsifSettings
from vadcli.networks.devices import enable_mixed_precision, to_memory_format
from vadcli.networks.layers import build_conv_stack, compute_downsampled_size
from vadcli.networks.optimization import create_adam, iterate_lr_schedule, step_optimizer
from vadcli.networks.protocol import InputSpec, Method, TrainingData
from vadcli.networks.samples import Samples
from vadcli.networks.transforms import apply_random_shift, build_network_input

_HALF_BATCH_SIZE = 96


class Ulsif(Method):
    def __init__(self, settings: UlsifSettings, input_spec: InputSpec) -> None:
        super().__init__(settings, input_spec)
        self.settings = settings
        self.ratio_network = nn.Sequential(
            build_conv_stack((12, 24, 32), input_spec.channel_count),
            nn.Flatten(),
            nn.Linear(32 * compute_downsampled_size(input_spec.side_length, 3) ** 2, 1),
        )

    def fit(self, data: TrainingData) -> None:
        assert data.unlabeled
        optimizer, max_ratio = create_adam(self.parameters(), 2e-3, 1e-4), self.settings.max_ratio
        for _ in iterate_lr_schedule(optimizer, self.settings.steps):
            pixels = torch.cat(
                [source.sample(_HALF_BATCH_SIZE).pixels for source in (data.normal, data.unlabeled)]
            )
            with enable_mixed_precision(pixels.device):
                logits = self._compute_logits(
                    apply_random_shift(pixels) if self.input_spec.is_image_model else pixels
                )
            normal, unlabeled = (max_ratio * logits.float().sigmoid()).chunk(2)
            step_optimizer(optimizer, compute_ratio_loss(normal, unlabeled, max_ratio))

    def score(self, samples: Samples) -> Tensor:
        """Return the negative log density ratio, up to a constant."""
        return functional.softplus(-self._compute_logits(samples.pixels))

    def _compute_logits(self, pixels: Tensor) -> Tensor:
        x = to_memory_format(build_network_input(pixels, self.input_spec))
        logits: Tensor = self.ratio_network(x)
        return logits


def compute_ratio_loss(normal: Tensor, unlabeled: Tensor, max_ratio: float) -> Tensor:
    """Return `0.5 * mean(unlabeled ** 2) - mean(normal)` of the estimated density ratios.

    The first mean is clamped to the minimum that a true ratio of at most `max_ratio` can attain.
    """
    lower_bound = normal.square().mean() / max_ratio
    return 0.5 * torch.maximum(unlabeled.square().mean(), lower_bound) - normal.mean()
