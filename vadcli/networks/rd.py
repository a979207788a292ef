"""The default method: R reconstructs motion patches, and D separates them from synthetic anomalies.

No layer pads, and all layers operate on 5x5-pixel cells, so a whole frame gives the same outputs
as the patches extracted from it.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.methods import METHODS, RdSettings
from vadcli.networks.devices import to_memory_format
from vadcli.networks.optimization import (
    create_adam,
    iterate_lr_schedule,
    minimize_loss,
    step_optimizer,
)
from vadcli.networks.patch_dataset import PatchDataset
from vadcli.networks.protocol import InputSpec, Method, TrainingData
from vadcli.networks.samples import Samples
from vadcli.networks.synthetic_anomalies import AnomalySynthesizer, GaussianNoise
from vadcli.networks.thread_limits import limit_to_one_thread
from vadcli.networks.transforms import (
    build_network_input,
)
from vadcli.preprocessing.grid import CELL, PATCH, STRIDE

_INPUT_CHANNELS, _LATENT_SIZE, _CONV_WIDTH, _HEAD_WIDTH = 4, 16, 32, 64
_FEATURE_COUNT = 2 * _CONV_WIDTH
_HALF_BATCH_SIZE, _RECONSTRUCTION_BATCH_SIZE, _REPLAY_BUFFER_SIZE = 64, 16, 4096
_LOGIT_RANGE = (-6, 9)
_SATURATION_LOGIT = 6
"""Logits above this value are compressed with asinh, which has no upper bound."""
_FIT_STEP_FRACTION = 0.65
"""The fraction of the training steps that `fit` takes; `refine` takes the rest."""


class Reconstructor(nn.Module):
    """R: a variational autoencoder per cell. One latent vector per patch would lose the motion."""

    def __init__(self) -> None:
        super().__init__()
        self.input_conv = nn.Conv2d(_INPUT_CHANNELS, _CONV_WIDTH, CELL, CELL)
        self.latent_mean = nn.Linear(_CONV_WIDTH, _LATENT_SIZE)
        self.log_sigma = nn.Parameter(torch.full((_LATENT_SIZE,), -2.0))
        self.decoder = nn.Linear(_LATENT_SIZE, _INPUT_CHANNELS * CELL * CELL)

    def encode(self, x: Tensor) -> Tensor:
        """Return the latent means, as (batch, cell rows, cell columns, latent size)."""
        mean: Tensor = self.latent_mean(self.input_conv(x).relu().permute(0, 2, 3, 1))
        return mean

    def decode(self, latent: Tensor) -> Tensor:
        return functional.pixel_shuffle(self.decoder(latent).permute(0, 3, 1, 2), CELL)


class Discriminator(nn.Module):
    """D: two logits per patch, for "is anomalous" and for "speed is the reason"."""

    def __init__(self) -> None:
        super().__init__()
        self.input_conv = nn.Conv2d(_INPUT_CHANNELS, _LATENT_SIZE, CELL, CELL)
        self.hidden_convs = nn.Sequential(
            nn.Conv2d(_LATENT_SIZE, _LATENT_SIZE, 2),
            nn.ReLU(True),
            nn.Conv2d(_LATENT_SIZE, _CONV_WIDTH, 2),
            nn.ReLU(True),
        )
        self.head = DiscriminatorHead()

    def compute_features(self, cell_features: Tensor) -> Tensor:
        """Map the output of `input_conv` to (batch, patch rows, patch columns, features)."""
        hidden = self.hidden_convs(cell_features.relu_())
        window = (PATCH // CELL - 2, STRIDE // CELL)
        pooled = [functional.avg_pool2d(hidden, *window), functional.max_pool2d(hidden, *window)]
        return torch.cat(pooled, 1).permute(0, 2, 3, 1)


class DiscriminatorHead(nn.Module):
    """D's last layers, conditioned on the patch's context because distant objects look slower."""

    def __init__(self) -> None:
        super().__init__()
        self.feature_projection = nn.Linear(_FEATURE_COUNT, _HEAD_WIDTH)
        self.context_modulation = nn.Sequential(
            nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2 * _HEAD_WIDTH)
        )
        self.logits = nn.Linear(_HEAD_WIDTH, 2)

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.context_modulation(context).chunk(2, -1)
        hidden = self.feature_projection(features) * (1 + scale) + shift
        logits: Tensor = self.logits(hidden.relu())
        return logits


class Rd(Method):
    reasons = METHODS["rd"].video_reasons
    requires_refinement = uses_other_detectors = supports_export = True
    replay_buffer: Tensor
    """D's features and the context of a sample of training patches, which `update` replays."""

    def __init__(self, settings: RdSettings, input_spec: InputSpec) -> None:
        super().__init__(settings, input_spec)
        self.settings = settings
        self.reconstructor, self.discriminator = Reconstructor(), Discriminator()
        self.register_buffer(
            "replay_buffer", torch.zeros(_REPLAY_BUFFER_SIZE, _FEATURE_COUNT + 4, dtype=torch.half)
        )
        if settings.score != "error":
            self.min_threshold = 2.5
            self.outlier_threshold = _SATURATION_LOGIT
            self.supports_update = True

    def fit(self, data: TrainingData) -> None:
        step_count = round(self.settings.steps * _FIT_STEP_FRACTION)
        self._train_networks(data, step_count, 8e-3, tolerate_label_noise=True)

    def refine(self, data: TrainingData) -> None:
        step_count = round(self.settings.steps * (1 - _FIT_STEP_FRACTION))
        synthesizer = self._train_networks(data, step_count, 4e-3, tolerate_label_noise=False)
        batch_count = _REPLAY_BUFFER_SIZE // (2 * _HALF_BATCH_SIZE)
        batches = synthesizer.iterate_batches(batch_count, _HALF_BATCH_SIZE)
        self.replay_buffer = torch.cat(
            [self._compute_head_inputs(x, context) for x, context, _ in batches]
        ).half()

    def update(self, data: TrainingData, max_score: float) -> None:
        """Train only D's head, so that the features in `replay_buffer` remain valid."""
        head = self.discriminator.head

        def compute_logits(head_inputs: Tensor) -> Tensor:
            logits: Tensor = head(head_inputs[:, :_FEATURE_COUNT], head_inputs[:, _FEATURE_COUNT:])
            return logits

        replay_inputs = self.replay_buffer.float()
        batches = (data.normal.sample(512) for _ in range(32))
        new_inputs = torch.cat(
            [self._compute_head_inputs(_build_input(batch), batch.context) for batch in batches]
        )
        with torch.no_grad():
            target_logits = compute_logits(replay_inputs).clamp(*_LOGIT_RANGE)
        optimizer = create_adam(head.parameters(), 1e-3)
        for _ in iterate_lr_schedule(optimizer, max(1, self.settings.steps // 20)):
            replay_indices = torch.randint(len(replay_inputs), (512,), device=self.device)
            new_indices = torch.randint(len(new_inputs), (512,), device=self.device)
            distillation_loss = functional.smooth_l1_loss(
                compute_logits(replay_inputs[replay_indices]).clamp(*_LOGIT_RANGE),
                target_logits[replay_indices],
            )
            hinge_loss = (compute_logits(new_inputs[new_indices])[:, 0] - max_score).relu().mean()
            step_optimizer(optimizer, distillation_loss + hinge_loss)

    def embed(self, samples: Samples) -> Tensor:
        std = self.replay_buffer[:, :_FEATURE_COUNT].float().std(0)
        features = self._compute_features(_build_input(samples)).flatten(1)
        # `tolist` makes the scales a constant, so that an exported graph omits `replay_buffer`.
        return features / features.new_tensor((std + 0.1 * std.mean()).tolist())

    def score(self, samples: Samples) -> Tensor:
        descriptors = self._compute_descriptors(_build_input(samples)).flatten(1)
        return self._score_descriptors(descriptors, samples.context)

    def score_windows(self, windows: Tensor, context: Tensor, active_mask: Tensor) -> Tensor:
        descriptors = self._compute_descriptors(build_network_input(windows.float(), InputSpec()))
        return self._score_descriptors(descriptors, context)

    def _compute_descriptors(self, x: Tensor) -> Tensor:
        """Return D's features of each patch in `x`, or its mean squared reconstruction error."""
        if self.settings.score != "error":
            return self._compute_features(x)
        errors = (self.reconstructor.decode(self.reconstructor.encode(x)) - x).square()
        return functional.avg_pool2d(errors.mean(1, True), PATCH, STRIDE).permute(0, 2, 3, 1)

    def _score_descriptors(self, descriptors: Tensor, context: Tensor) -> Tensor:
        if self.settings.score == "error":
            return torch.cat([descriptors.add(1e-6).log()] * 2, -1)
        logits: Tensor = self.discriminator.head(descriptors, context)
        anomaly_logits, speed_logits = logits.unbind(-1)
        # Compression keeps one extreme patch from dominating its neighbors, and preserves ranking.
        excess = (anomaly_logits - _SATURATION_LOGIT).relu() / _SATURATION_LOGIT
        excess = (excess + (excess.square() + 1).sqrt()).log()  # asinh, which cannot be exported
        clamped = anomaly_logits.clamp(_LOGIT_RANGE[0], _SATURATION_LOGIT)
        scores = clamped + _SATURATION_LOGIT / 2 * excess
        return scores[..., None] - torch.stack([-speed_logits, speed_logits], -1).relu()

    def _compute_features(self, x: Tensor, noise: GaussianNoise | None = None) -> Tensor:
        """Return D's features of R(x). With `noise`, the latent is sampled, not set to its mean."""
        reconstructor, discriminator = self.reconstructor, self.discriminator
        if self.settings.score == "dx":
            return discriminator.compute_features(discriminator.input_conv(x))
        # The three layers from R's hidden layer to D's first are linear, so they are fused.
        input_weight = discriminator.input_conv.weight.flatten(1)
        latent_weight = input_weight @ reconstructor.decoder.weight
        decoded_bias = reconstructor.decoder(reconstructor.latent_mean.bias)
        fused_bias = functional.linear(decoded_bias, input_weight, discriminator.input_conv.bias)
        hidden = reconstructor.input_conv(x).relu_()
        # `baddbmm` accepts the transposed view, which `linear` would copy.
        fused_weight = (latent_weight @ reconstructor.latent_mean.weight).T
        cell_features = torch.baddbmm(
            fused_bias, hidden.flatten(2).transpose(1, 2), fused_weight.expand(x.shape[0], -1, -1)
        )
        if noise:
            noise_weight = (latent_weight * reconstructor.log_sigma.exp()).T
            cell_features = cell_features + noise.sample_like(cell_features) @ noise_weight
        cell_features = cell_features.view(x.shape[0], *hidden.shape[2:], -1).permute(0, 3, 1, 2)
        return discriminator.compute_features(to_memory_format(cell_features))

    @torch.no_grad()
    def _compute_head_inputs(self, x: Tensor, context: Tensor) -> Tensor:
        return torch.cat([self._compute_features(x).flatten(1), context], 1)

    def _train_networks(
        self, data: TrainingData, step_count: int, learning_rate: float, tolerate_label_noise: bool
    ) -> AnomalySynthesizer:
        assert isinstance(data.normal, PatchDataset)
        synthesizer, noise = AnomalySynthesizer(data.normal), GaussianNoise()
        reconstructor, log_sigma = self.reconstructor, self.reconstructor.log_sigma

        def compute_loss(x: Tensor, context: Tensor, is_fast: Tensor) -> Tensor:
            logits = self.discriminator.head(self._compute_features(x, noise).flatten(1), context)
            mean = reconstructor.encode(x[:_RECONSTRUCTION_BATCH_SIZE])
            error = functional.mse_loss(reconstructor.decode(mean), x[:_RECONSTRUCTION_BATCH_SIZE])
            kl_divergence = (mean.square() + (2 * log_sigma).exp() - 2 * log_sigma - 1) / 2
            discriminator_loss = compute_discriminator_loss(logits, is_fast, tolerate_label_noise)
            return discriminator_loss + 0.2 * error + 1e-3 * kl_divergence.mean()

        optimizer = create_adam(self.parameters(), learning_rate)
        # Layers this small gain nothing from more threads, but batch prefetching can use a core.
        with limit_to_one_thread():
            batches = synthesizer.iterate_batches(step_count, _HALF_BATCH_SIZE)
            minimize_loss(compute_loss, optimizer, batches, step_count)
        return synthesizer


def compute_discriminator_loss(
    logits: Tensor, is_fast: Tensor, tolerate_label_noise: bool
) -> Tensor:
    """Return the cross-entropy of (batch, 2) `logits`: a normal half, then an anomalous half.

    `is_fast` labels the reason of each anomaly. `tolerate_label_noise` down-weights normal patches
    with a high anomaly logit, because the training video may contain anomalies.
    """
    normal, anomalous = logits.chunk(2)
    normal_losses = functional.softplus(normal[:, 0])
    if tolerate_label_noise:
        normal_losses = normal_losses * torch.sigmoid(2 * (3 - normal[:, 0].detach()))
    anomaly_losses = functional.softplus(-anomalous[:, 0])
    reason_loss = functional.binary_cross_entropy_with_logits(anomalous[:, 1], is_fast.float())
    return (normal_losses.mean() + anomaly_losses.mean()) / 2 + 0.1 * reason_loss


def _build_input(samples: Samples) -> Tensor:
    return build_network_input(samples.pixels, InputSpec())
