"""Multi-class novelty detection: Perera and Patel, CVPR 2019. The score is minus the top logit."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.baselines.transformers_backbone import (
    CosineHead,
    FeatureScaling,
    TransformersBackbone,
    get_input_side_length,
    load_backbone_config,
)
from vadcli.methods import NO_BACKBONE, MembershipSettings
from vadcli.networks.devices import enable_mixed_precision
from vadcli.networks.layers import build_conv_stack, compute_downsampled_size
from vadcli.networks.optimization import create_adam, iterate_lr_schedule, step_optimizer
from vadcli.networks.protocol import InputSpec, Method, TrainingData
from vadcli.networks.samples import ImageDataset, Samples, SampleSource
from vadcli.networks.transforms import apply_random_shift, normalize_pixels

_BATCH_SIZE, _SHARED_WIDTH = 64, 256


class Membership(Method):
    def __init__(self, settings: MembershipSettings, input_spec: InputSpec) -> None:
        super().__init__(settings, input_spec)
        self.settings = settings
        self.backbone = (
            TransformersBackbone(input_spec.architecture_config)
            if input_spec.architecture_config
            else None
        )
        self.shared_layers: nn.Module
        head_class: type[nn.Linear]
        if self.backbone:
            # Hidden layers on top of it would soon assign every image to some class confidently.
            width, head_class = self.backbone.feature_count, CosineHead
            self.shared_layers = FeatureScaling(width)
        else:
            width, head_class = _SHARED_WIDTH, nn.Linear
            self.shared_layers = nn.Sequential(
                build_conv_stack((24, 48, 96), input_spec.channel_count),
                nn.Flatten(),
                nn.Linear(96 * compute_downsampled_size(input_spec.side_length, 3) ** 2, width),
                nn.LayerNorm(width),  # else higher contrast would raise every logit
                nn.ReLU(),
            )
        self.class_head = head_class(width, input_spec.class_count)
        self.reference_head = head_class(width, max(input_spec.reference_class_count, 1))

    @staticmethod
    def select_side_length(settings: MembershipSettings, native_side_length: int) -> int:
        config = Membership.load_architecture_config(settings)
        return (
            get_input_side_length(config)
            if config
            else Method.select_side_length(settings, native_side_length)
        )

    @staticmethod
    def load_architecture_config(settings: MembershipSettings) -> str:
        return (
            ""
            if settings.backbone in ("", NO_BACKBONE)
            else load_backbone_config(settings.backbone)
        )

    def fit(self, data: TrainingData) -> None:
        if self.backbone:
            self.backbone.load_pretrained_weights(self.settings.backbone)
        sources = [
            self._precompute_features(source) for source in (data.normal, data.reference) if source
        ]
        for head, source in zip((self.class_head, self.reference_head), sources, strict=False):
            if isinstance(head, CosineHead):
                head.initialize_from_class_means(source.pixels, source.classes)
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = (
            create_adam(weights, 1e-3) if self.backbone else create_adam(weights, 2e-3, 1e-4)
        )
        for _ in iterate_lr_schedule(optimizer, self.settings.steps):
            inputs, classes = zip(*(source.sample(_BATCH_SIZE) for source in sources), strict=True)
            x = torch.cat(inputs)
            with enable_mixed_precision(x.device):
                features = self.shared_layers(
                    x if self.backbone else normalize_pixels(apply_random_shift(x))
                ).split(_BATCH_SIZE)
                logits = self.class_head(features[0])
                loss = functional.cross_entropy(logits, classes[0])
                loss = loss + self.settings.membership_weight * compute_membership_loss(
                    logits, classes[0]
                )
                if data.reference:
                    loss = loss + functional.cross_entropy(
                        self.reference_head(features[1]), classes[1]
                    )
            step_optimizer(optimizer, loss)

    def score(self, samples: Samples) -> Tensor:
        return self.score_and_classify(samples)[0]

    def score_and_classify(self, samples: Samples) -> tuple[Tensor, Tensor]:
        x = self.backbone(samples.pixels) if self.backbone else normalize_pixels(samples.pixels)
        max_logits, classes = self.class_head(self.shared_layers(x)).max(1)
        return -max_logits[:, None], classes

    def _precompute_features(self, source: SampleSource) -> ImageDataset:
        """Run the frozen backbone once per image, instead of at every training step."""
        assert isinstance(source, ImageDataset)
        return (
            ImageDataset(self.backbone.extract_features(source.pixels), source.classes)
            if self.backbone
            else source
        )


def compute_membership_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the weighted squared error between the sigmoids and the one-hot `classes`."""
    one_hot = torch.arange(logits.shape[1], device=logits.device) == classes[:, None]
    weights = torch.where(one_hot, 1, 5 / (logits.shape[1] - 1))
    return (weights * (one_hot.float() - logits.sigmoid()).square()).sum(1).mean()
