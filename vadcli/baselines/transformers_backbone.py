"""A frozen, pretrained image network from Hugging Face or a directory, and its head layers."""

import json
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.errors import VadError, wrap_errors
from vadcli.networks.backbone import IMAGENET_MEAN, IMAGENET_STD
from vadcli.networks.devices import to_memory_format
from vadcli.progress import track_progress

_DEFAULT_SIDE_LENGTH = 128
"""The input size of networks whose configuration has no `image_size`."""


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise VadError("a backbone needs transformers: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@cache
def load_backbone_config(name: str) -> str:
    """Return the architecture as JSON. Models store it, so that they load offline."""
    with wrap_errors(f"--backbone {name}", ValueError):
        config = (
            _import_transformers()
            .AutoConfig.from_pretrained(name, trust_remote_code=False)
            .to_dict()
        )
    if config.get("num_channels") != 3:
        raise VadError(f"--backbone {name}: must take RGB images (num_channels = 3)")
    excluded_keys = ("id2label", "label2id", "_name_or_path")
    return json.dumps({key: value for key, value in config.items() if key not in excluded_keys})


def get_input_side_length(config_json: str) -> int:
    return min(int(json.loads(config_json).get("image_size", _DEFAULT_SIDE_LENGTH)), 384)


class TransformersBackbone(nn.Module):
    def __init__(self, config_json: str) -> None:
        super().__init__()
        transformers = _import_transformers()
        config = transformers.AutoConfig.for_model(**json.loads(config_json))
        self.network = transformers.AutoModel.from_config(config, trust_remote_code=False).float()
        self.requires_grad_(False)
        self.feature_count: int = getattr(
            config, "hidden_sizes", [getattr(config, "hidden_size", 0)]
        )[-1]

    def load_pretrained_weights(self, name: str) -> None:
        with wrap_errors(f"--backbone {name}", ValueError):
            pretrained = _import_transformers().AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
        self.network.load_state_dict(pretrained.state_dict())

    def forward(self, pixels: Tensor) -> Tensor:
        mean, std = (
            pixels.new_tensor(values).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD)
        )
        x = to_memory_format((pixels - mean) / std)
        hidden: Tensor = self.network.eval()(pixel_values=x).last_hidden_state
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0]

    @torch.no_grad()
    def extract_features(self, pixels: Tensor) -> Tensor:
        return torch.cat(
            [
                self(batch.float())
                for batch in track_progress(torch.split(pixels, 32), "Backbone", "batch")
            ]
        )


class FeatureScaling(nn.Module):
    """A learned weight for each of a backbone's features."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(feature_count))

    def forward(self, features: Tensor) -> Tensor:
        return features * (10 * self.log_weights).exp()


class CosineHead(nn.Linear):
    """A linear layer whose logits are scaled cosine similarities to the class vectors."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(
            20 * functional.normalize(input), functional.normalize(self.weight), self.bias
        )

    @torch.no_grad()
    def initialize_from_class_means(self, features: Tensor, classes: Tensor) -> None:
        """Set the weights to the class means, and the bias so that the mean top logit is 1."""
        one_hot = functional.one_hot(classes, self.out_features).T.float()
        self.weight.copy_(functional.normalize(one_hot @ functional.normalize(features)))
        self.bias.zero_()
        self.bias.add_(1 - self(features).amax(1).mean())
