"""The R and D of `rd-paper`: in the paper's architecture, or small enough to converge on a CPU."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from vadcli.networks.layers import compute_downsampled_size

_ENSEMBLE_SIZE = 4


class Reconstructor(nn.Module):
    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, x: Tensor, sample_latent: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Return the reconstruction, and the latent's mean and log variance."""
        mean, log_variance = self.encoder(x).chunk(2, 1)
        log_variance = log_variance.clamp(max=8)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp() if sample_latent else mean
        return self.decoder(z)[..., : x.shape[-2], : x.shape[-1]], mean, log_variance


def build_paper_networks(
    channel_count: int, side_length: int, width: int, latent_size: int
) -> tuple[Reconstructor, nn.Module]:
    """Return R and D. R has four convolutions on each side of a latent vector."""
    widths = [channel_count, *(width << depth for depth in range(4))]
    bottleneck_shape = (
        widths[-1],
        compute_downsampled_size(side_length, 4),
        compute_downsampled_size(side_length, 4),
    )
    feature_count = bottleneck_shape[0] * bottleneck_shape[1] ** 2

    def build_encoder(output_count: int) -> nn.Module:
        return nn.Sequential(
            *_build_downsampling_layers(widths),
            nn.Flatten(),
            nn.Linear(feature_count, output_count),
        )

    decoder = nn.Sequential(
        nn.Linear(latent_size, feature_count),
        nn.Unflatten(1, bottleneck_shape),
        *_build_upsampling_layers(widths),
    )
    return Reconstructor(build_encoder(2 * latent_size), decoder), build_encoder(1)


def build_small_networks(
    channel_count: int, side_length: int, width: int, latent_size: int, is_image_model: bool
) -> tuple[Reconstructor, nn.Module]:
    """Return R and D. R has two convolutions on each side of a latent map, for a sharp R(x)."""
    widths = [channel_count, width, 2 * width]
    encoder = nn.Sequential(
        *_build_downsampling_layers(widths), nn.Conv2d(widths[-1], 2 * latent_size, 1)
    )
    decoder = nn.Sequential(
        nn.Conv2d(latent_size, widths[-1], 1), *_build_upsampling_layers(widths)
    )
    # R converges faster if it starts with a low latent variance and a nearly gray output.
    [*encoder.parameters()][-1].data[latent_size:] = -8
    [*decoder.parameters()][-2].data *= 0.1
    return Reconstructor(encoder, decoder), _build_discriminator_ensemble(
        channel_count, side_length, width, is_image_model
    )


def _build_discriminator_ensemble(
    channel_count: int, side_length: int, width: int, is_image_model: bool
) -> nn.Module:
    """Return small Ds as convolution groups, one logit each. A single D has a high variance."""
    widths = [_ENSEMBLE_SIZE * width << depth for depth in range(3 if is_image_model else 2)]
    # At full resolution, D would detect any reconstruction by its texture, whatever its content.
    layers = [
        nn.AvgPool2d(2),
        *_build_downsampling_layers([channel_count, widths[0]]),
        *_build_downsampling_layers(widths, 3, _ENSEMBLE_SIZE),
    ]
    if is_image_model:
        layers += [
            nn.Conv2d(
                widths[-1],
                _ENSEMBLE_SIZE,
                compute_downsampled_size(side_length, 4),
                groups=_ENSEMBLE_SIZE,
            )
        ]
    else:  # an object may be anywhere in a patch
        layers += [
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(widths[-1], _ENSEMBLE_SIZE, 1, groups=_ENSEMBLE_SIZE),
        ]
    return nn.Sequential(*layers, nn.Flatten())


def _build_batch_norm(width: int) -> nn.Module:
    return nn.BatchNorm2d(width, eps=1e-6, momentum=0.1)


def _build_downsampling_layers(
    widths: list[int], kernel_size: int = 5, groups: int = 1
) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(widths):
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, 2, kernel_size // 2, groups=groups)
        layers += [conv, _build_batch_norm(out_channels), nn.LeakyReLU(0.2)]
    return layers


def _build_upsampling_layers(widths: list[int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(widths[::-1]):
        layers += [
            _build_batch_norm(in_channels),
            nn.ReLU(),
            nn.ConvTranspose2d(in_channels, out_channels, 5, 2, 2, 1),
        ]
    return [*layers, nn.Tanh()]
