"""Deep SVDD: Ruff et al., "Deep One-Class Classification", ICML 2018.

No layer has a bias or a bounded activation, and the center is fixed away from zero: any of
those would let the network map everything to the center.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.methods import SvddSettings
from vadcli.networks.devices import get_memory_format
from vadcli.networks.optimization import create_adam, iterate_lr_schedule, step_optimizer
from vadcli.networks.protocol import InputSpec, Method, TrainingData
from vadcli.networks.samples import Samples
from vadcli.networks.transforms import build_network_input

_BATCH_SIZE, _WEIGHT_DECAY = 200, 1e-6
_WIDTHS = (8, 4)


def _build_conv_block(
    in_channels: int,
    out_channels: int,
    pooling: int = 2,
    memory_format: torch.memory_format = torch.channels_last,
) -> list[nn.Module]:
    """The activation follows the pooling, which gives the same output with less computation."""
    conv = nn.Conv2d(in_channels, out_channels, 5, padding=2, bias=False)
    # Channels-last weights are twice as fast.
    weight = torch.empty_like(conv.weight, memory_format=memory_format)
    conv.weight.data = weight.copy_(conv.weight.data)
    norm = nn.BatchNorm2d(out_channels, 1e-4, affine=False)
    return [conv, norm, nn.MaxPool2d(pooling), nn.LeakyReLU(0.1)]


class Svdd(Method):
    center: Tensor
    input_range: Tensor
    """The minimum and maximum of the normal images after contrast normalization."""

    def __init__(self, settings: SvddSettings, input_spec: InputSpec) -> None:
        super().__init__(settings, input_spec)
        self.settings = settings
        first_width, second_width = _WIDTHS
        self.encoder = nn.Sequential(
            *_build_conv_block(input_spec.channel_count, first_width),
            *_build_conv_block(first_width, second_width),
            nn.Flatten(),
            nn.Linear(
                second_width * (input_spec.side_length // 4) ** 2, settings.latent, bias=False
            ),
        )
        self.register_buffer("center", torch.zeros(settings.latent))
        self.register_buffer("input_range", torch.tensor([0.0, 1.0]))

    @staticmethod
    def select_side_length(settings: SvddSettings, native_side_length: int) -> int:
        return 28 if native_side_length <= 28 else 32

    def fit(self, data: TrainingData) -> None:
        self.encoder.to(self.device, memory_format=get_memory_format(self.device))  # type: ignore[call-overload]
        if self.input_spec.is_image_model:
            self.input_range = torch.stack(
                self._build_input(data.normal.sample(10 * _BATCH_SIZE)).aminmax()
            )
        self._pretrain_autoencoder(data)
        with torch.no_grad():
            embeddings = torch.cat(
                [self._encode_samples(data.normal.sample(_BATCH_SIZE)) for _ in range(20)]
            )
            self.center = clamp_magnitude(embeddings.mean(0))
        optimizer = create_adam(self.parameters(), 2e-4, _WEIGHT_DECAY)
        has_soft_boundary = self.settings.objective != "one-class"
        for _ in iterate_lr_schedule(optimizer, self.settings.steps):
            distances = self._compute_squared_distances(
                data.normal.sample(min(_BATCH_SIZE, len(data.normal)))
            )
            step_optimizer(
                optimizer,
                compute_soft_boundary_loss(distances, self.settings.nu)
                if has_soft_boundary
                else distances.mean(),
            )

    def score(self, samples: Samples) -> Tensor:
        return self._compute_squared_distances(samples).add(1e-12).log()[:, None]

    def _compute_squared_distances(self, samples: Samples) -> Tensor:
        return (self._encode_samples(samples) - self.center).square().sum(1)

    def _encode_samples(self, samples: Samples) -> Tensor:
        embeddings: Tensor = self.encoder(self._build_input(samples))
        return embeddings

    def _build_input(self, samples: Samples) -> Tensor:
        x = build_network_input(samples.pixels, self.input_spec)
        if self.input_spec.is_image_model:
            x = x - x.mean((1, 2, 3), keepdim=True)
            x = x / (x.abs().mean((1, 2, 3), keepdim=True) + 1e-2)
            x = (x - self.input_range[0]) / (self.input_range[1] - self.input_range[0] + 1e-6)
        return x

    def _pretrain_autoencoder(self, data: TrainingData) -> None:
        (first_width, second_width), side_length = _WIDTHS, self.input_spec.side_length
        decoder = nn.Sequential(
            nn.Linear(self.settings.latent, second_width * (side_length // 4) ** 2, bias=False),
            nn.Unflatten(1, (second_width, side_length // 4, side_length // 4)),
            nn.LeakyReLU(0.1),
            nn.Upsample(side_length // 2),
            *_build_conv_block(
                second_width, first_width, pooling=1, memory_format=get_memory_format(self.device)
            ),
            nn.Conv2d(first_width, 4 * self.input_spec.channel_count, 3, padding=1),
            nn.PixelShuffle(2),
        ).to(self.device)
        optimizer = create_adam([*self.parameters(), *decoder.parameters()], 3e-3, _WEIGHT_DECAY)
        for _ in iterate_lr_schedule(optimizer, self.settings.pretrain_steps, "Pretraining"):
            x = self._build_input(data.normal.sample(min(_BATCH_SIZE // 2, len(data.normal))))
            step_optimizer(optimizer, functional.mse_loss(decoder(self.encoder(x)), x))


def clamp_magnitude(center: Tensor, min_magnitude: float = 0.1) -> Tensor:
    return center.abs().clamp(min=min_magnitude).copysign(center)


def compute_soft_boundary_loss(distances: Tensor, nu: float) -> Tensor:
    """Return the loss of squared `distances`, with the radius at their (1 - `nu`) quantile."""
    radius_squared = distances.detach().sqrt().quantile(1 - nu).square()
    return radius_squared + (distances - radius_squared).relu().mean() / nu
