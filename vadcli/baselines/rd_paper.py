"""R+D as published: Sabokrou et al., CVPR 2018 and TNNLS 2021.

R and D are trained adversarially; then R is frozen and D is retrained against it. At inference,
every input of D is a reconstruction, so D must reject abnormal content and ignore R's artifacts.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.baselines.rd_paper_networks import build_paper_networks, build_small_networks
from vadcli.methods import RdPaperSettings
from vadcli.networks.devices import get_memory_format
from vadcli.networks.optimization import create_adam, iterate_lr_schedule, step_optimizer
from vadcli.networks.protocol import InputSpec, Method, TrainingData
from vadcli.networks.samples import Samples, SampleSource

_ADVERSARIAL_BATCH_SIZE, _D_BATCH_SIZE, _CONVERGENCE_CHECK_INTERVAL = 16, 32, 25
_R_LEARNING_RATE, _D_ADVERSARIAL_LEARNING_RATE, _D_RETRAINING_LEARNING_RATE = 1e-2, 1e-3, 5e-3
"""Learning rates up to a width of 16. They shrink in proportion for wider networks."""
_BATCH_NORM_FREEZE_FRACTION = 0.4
"""Batch norm is frozen after this fraction of a stage, so that training matches inference."""
_EQUILIBRIUM_TOLERANCE = 0.15
"""R stops early only if D's mean output on reconstructions is within this distance of 0.5."""
_INSTANCE_NOISE_SIGMA = 0.05
"""Noise on D's real and fake training inputs, which masks R's artifacts."""


class RdPaper(Method):
    def __init__(self, settings: RdPaperSettings, input_spec: InputSpec) -> None:
        super().__init__(settings, input_spec)
        self.settings = settings
        sizes = (
            input_spec.channel_count if input_spec.is_image_model else 1,
            input_spec.side_length,
            settings.width,
            settings.latent,
        )
        self.reconstructor, self.discriminator = (
            build_paper_networks(*sizes)
            if settings.networks == "paper"
            else build_small_networks(*sizes, input_spec.is_image_model)
        )

    @staticmethod
    def select_side_length(settings: RdPaperSettings, native_side_length: int) -> int:
        return 32

    def fit(self, data: TrainingData) -> None:
        self.to(self.device, memory_format=get_memory_format(self.device))  # type: ignore[call-overload]
        adversarial_step_count = self.settings.steps // 2
        self._train_adversarially(data.normal, adversarial_step_count)
        self.reconstructor.eval()
        self._retrain_discriminator(data.normal, self.settings.steps - adversarial_step_count)

    def score(self, samples: Samples) -> Tensor:
        x = self._build_input(samples)
        match self.settings.score:
            case "dx":
                scores: Tensor = -self.discriminator(x).mean(1, keepdim=True)
            case "drx":
                scores = -self.discriminator(self.reconstructor(x)[0]).mean(1, keepdim=True)
            case "error":
                scores = (
                    (self.reconstructor(x)[0] - x).square().flatten(1).mean(1, keepdim=True).sqrt()
                )
            case _:
                scores = self.reconstructor(x)[1].square().flatten(1).sum(1, keepdim=True) / 2
        return scores

    def reconstruct(self, samples: Samples) -> tuple[Tensor, Tensor]:
        x = self._build_input(samples)
        return (x + 1) * 127.5, (self.reconstructor(x)[0] + 1) * 127.5

    def _train_adversarially(self, source: SampleSource, step_count: int) -> None:
        r_optimizer = create_adam(
            self.reconstructor.parameters(), self._scale_learning_rate(_R_LEARNING_RATE)
        )
        d_optimizer = create_adam(
            self.discriminator.parameters(), self._scale_learning_rate(_D_ADVERSARIAL_LEARNING_RATE)
        )
        for step in iterate_lr_schedule(r_optimizer, step_count, "Training R and D"):
            self.reconstructor.train(step < step_count * _BATCH_NORM_FREEZE_FRACTION)
            x = self._build_input(source.sample(_ADVERSARIAL_BATCH_SIZE))
            reconstruction, mean, log_variance = self.reconstructor(
                self._add_input_noise(x), self.settings.kl_weight > 0
            )
            real, fake = self._discriminate(x, reconstruction)
            # R and D share one forward pass; each receives the gradient of its own loss.
            self.zero_grad()
            losses = (
                compute_discriminator_loss(real, fake),
                compute_reconstructor_loss(
                    fake, x, reconstruction, mean, log_variance, self.settings
                ),
            )
            for network, loss in zip((self.discriminator, self.reconstructor), losses, strict=True):
                torch.autograd.backward(loss, retain_graph=True, inputs=list(network.parameters()))
            d_optimizer.step()
            r_optimizer.step()
            if (step + 1) % _CONVERGENCE_CHECK_INTERVAL == 0 and self._has_converged(
                x, reconstruction, fake
            ):
                break

    @torch.no_grad()
    def _has_converged(self, x: Tensor, reconstruction: Tensor, fake: Tensor) -> bool:
        """Apply the papers' stopping rule: R's error is under `rho`, and D is near chance."""
        error = float(functional.mse_loss(reconstruction, x))
        real_probability = float(fake.sigmoid().mean())
        return error < self.settings.rho and abs(real_probability - 0.5) < _EQUILIBRIUM_TOLERANCE

    def _retrain_discriminator(self, source: SampleSource, step_count: int) -> None:
        """Train D from scratch, because adversarial training made it detect R's artifacts.

        R's input is warped here. R removes pixel noise, so with noise the artifacts would be the
        only difference between real and fake samples.
        """
        for layer in self.discriminator.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
                layer.reset_parameters()
        optimizer = create_adam(
            self.discriminator.parameters(), self._scale_learning_rate(_D_RETRAINING_LEARNING_RATE)
        )
        for step in iterate_lr_schedule(optimizer, step_count, "Training D"):
            self.discriminator.train(step < step_count * _BATCH_NORM_FREEZE_FRACTION)
            x = self._build_input(source.sample(_D_BATCH_SIZE))
            with torch.no_grad():
                reconstruction = self.reconstructor(apply_random_warp(x, self.settings.warp))[0]
            step_optimizer(
                optimizer, compute_discriminator_loss(*self._discriminate(x, reconstruction))
            )

    def _discriminate(self, x: Tensor, reconstruction: Tensor) -> tuple[Tensor, Tensor]:
        # One batch, or batch norm would treat the two classes differently than scoring does.
        batch = torch.cat([x, reconstruction])
        real, fake = self.discriminator(
            batch + _INSTANCE_NOISE_SIGMA * torch.randn_like(batch)
        ).chunk(2)
        return real, fake

    def _scale_learning_rate(self, base_learning_rate: float) -> float:
        return base_learning_rate * min(1, 16 / self.settings.width)

    def _build_input(self, samples: Samples) -> Tensor:
        pixels = samples.pixels if self.input_spec.is_image_model else samples.pixels[:, 1:2]
        return pixels / 127.5 - 1

    def _add_input_noise(self, x: Tensor) -> Tensor:
        """Add noise with a random sigma per sample, down to 0, which is R's input at inference."""
        sigmas = self.settings.noise * torch.rand(len(x), 1, 1, 1, device=x.device)
        return x + sigmas * torch.randn_like(x)


def apply_random_warp(x: Tensor, sigma: float) -> Tensor:
    """Warp each sample by its own 2x2 matrix: the identity plus Gaussian noise of `sigma`."""
    matrices = torch.eye(2, device=x.device) + sigma * torch.randn(len(x), 2, 2, device=x.device)
    grid = functional.affine_grid(
        functional.pad(matrices, (0, 1)), list(x.shape), align_corners=False
    )
    return functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def compute_discriminator_loss(real: Tensor, fake: Tensor) -> Tensor:
    """Return the GAN loss of D's `real` and `fake` logits, which are high for normal samples."""
    return functional.softplus(-real).mean() + functional.softplus(fake).mean()


def compute_reconstructor_loss(
    fake: Tensor,
    x: Tensor,
    reconstruction: Tensor,
    mean: Tensor,
    log_variance: Tensor,
    settings: RdPaperSettings,
) -> Tensor:
    error = (x - reconstruction).square().flatten(1).sum(1)
    kl_divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
    adversarial_loss = functional.softplus(-fake).mean()
    return (
        adversarial_loss
        + settings.reconstruction_weight * error.mean()
        + settings.kl_weight * kl_divergence
    )
