"""Nearest-neighbor distance to the normal images in the feature space of a pretrained backbone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vadcli.networks.backbone import Backbone, load_backbone_weights

BACKBONE_SIDE_LENGTH = 128
_STAGE_COUNT, _MAX_EMBEDDING_COUNT = 5, 4096


class EmbeddingIndex(nn.Module):
    """Holds `embeddings` and the backbone's weights as buffers, so scoring needs no download."""

    embeddings: Tensor
    """Unit vectors of the normal images, as (images, features)."""

    @torch.no_grad()
    def fit(self, backbone_name: str, images: Tensor) -> None:
        """Index `images`: (count, channels, height, width) in [0, 255], in random order."""
        for name, values in load_backbone_weights(backbone_name, _STAGE_COUNT).items():
            self.register_buffer(name.replace(".", "/"), values.to(images.device))
        batches = torch.split(images[:_MAX_EMBEDDING_COUNT], 64)
        embeddings = torch.cat([self._embed_images(batch.float()) for batch in batches])
        self.register_buffer("embeddings", embeddings)

    def forward(self, images: Tensor) -> Tensor:
        """Return each image's cosine distance to its nearest neighbor in `embeddings`."""
        return 1 - (self._embed_images(images) @ self.embeddings.T).amax(1)

    def _embed_images(self, images: Tensor) -> Tensor:
        """Return the backbone's last stage, pooled to 2x2 and L2-normalized."""
        weights = {name.replace("/", "."): values for name, values in self.named_buffers()}
        stages = Backbone(weights)(images.permute(0, 2, 3, 1))
        return functional.normalize(functional.adaptive_avg_pool2d(stages[-1], 2).flatten(1))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Register the buffers first, because only `state_dict` has their names and shapes."""
        for name, values in state_dict.items():
            if name.startswith(prefix):
                self.register_buffer(name.removeprefix(prefix), torch.empty_like(values))
        super()._load_from_state_dict(state_dict, prefix, *args)
