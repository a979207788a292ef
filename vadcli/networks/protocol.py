"""The base class of all methods: a network that is fitted to samples and scores them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vadcli.arrays import Array
from vadcli.networks.samples import Samples, SampleSource, encode_context
from vadcli.preprocessing.grid import PATCH, STRIDE


@dataclass(frozen=True)
class InputSpec:
    """The input of a method. The defaults describe video patches that span three frames."""

    is_image_model: bool = False
    channel_count: int = 4
    """Color channels of an image, or motion channels of a patch."""
    side_length: int = PATCH
    class_count: int = 0
    reference_class_count: int = 0
    architecture_config: str = ""
    """Further data needed to rebuild the network, such as a backbone's configuration as JSON."""


@dataclass(frozen=True)
class TrainingData:
    normal: SampleSource
    unlabeled: SampleSource | None = None
    reference: SampleSource | None = None


class Method(nn.Module):
    """Subclasses take their settings and an `InputSpec`, and implement `fit` and `score`."""

    reasons: ClassVar[tuple[str, ...]] = ("unusual",)
    """The anomaly types that the method distinguishes, one per score column."""
    min_threshold = -float("inf")
    """The lowest raw threshold, for scores that have an absolute scale."""
    requires_refinement = False
    """Whether `refine` must follow `fit`, on the training data without its outliers."""
    outlier_threshold = -float("inf")
    """The raw score that training data must exceed to be excluded before `refine`."""
    uses_other_detectors = False
    """Whether the method is combined with the other detectors. The baselines run alone."""
    supports_update = False
    """Whether `update` and `embed` are implemented."""
    supports_export = False
    """Whether `score_windows` and `embed` can be traced to ONNX graphs."""

    def __init__(self, settings: Any, input_spec: InputSpec) -> None:
        super().__init__()
        self.input_spec = input_spec

    @staticmethod
    def select_side_length(settings: Any, native_side_length: int) -> int:
        """Return the side length in pixels to which images are resized."""
        return 32 if native_side_length <= 48 else 64

    @staticmethod
    def load_architecture_config(settings: Any) -> str:
        """Return the value of `InputSpec.architecture_config` for a new model."""
        return ""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def fit(self, data: TrainingData) -> None:
        raise NotImplementedError

    def refine(self, data: TrainingData) -> None:
        raise NotImplementedError

    def update(self, data: TrainingData, max_score: float) -> None:
        """Fine-tune so that `data.normal` scores under `max_score`, without forgetting."""
        raise NotImplementedError

    def embed(self, samples: Samples) -> Tensor:
        """Return (samples, features) embeddings with about unit standard deviation."""
        raise NotImplementedError

    def score(self, samples: Samples) -> Tensor:
        """Return (samples, reasons) raw scores on any scale; higher is more anomalous."""
        raise NotImplementedError

    def score_and_classify(self, samples: Samples) -> tuple[Tensor, Tensor | None]:
        """Return the scores, and the predicted class indices if the method has classes."""
        return self.score(samples), None

    def reconstruct(self, samples: Samples) -> tuple[Tensor, Tensor] | None:
        """Return inputs and their reconstructions in [0, 255], if the method can display them."""
        return None

    @torch.inference_mode()
    def sample_reconstructions(self, source: SampleSource) -> tuple[Array, Array] | None:
        """Return the result of `reconstruct` for 32 random samples, as arrays."""
        pair = self.reconstruct(source.sample(32))
        return pair and (pair[0].cpu().numpy(), pair[1].cpu().numpy())

    def score_windows(self, windows: Tensor, context: Tensor, active_mask: Tensor) -> Tensor:
        """Return (n, rows, columns, reasons) scores for uint8 (n, 3, height, width) `windows`.

        Only the scores in the (n, rows, columns) `active_mask` are valid. This implementation
        extracts each patch; a subclass may be fully convolutional.
        """
        patches = windows.unfold(2, PATCH, STRIDE).unfold(3, PATCH, STRIDE).movedim(1, 3)
        scores = context.new_zeros(*active_mask.shape, len(self.reasons))
        for patch_coordinates in torch.split(active_mask.nonzero(), 512):
            index = patch_coordinates.unbind(1)
            scores[index] = self.score(Samples(patches[index].float(), context[index]))
        return scores


class WindowScorer(nn.Module):
    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def forward(
        self, windows: Tensor, active_mask: Tensor, rows: Tensor, columns: Tensor, steps: Tensor
    ) -> Tensor:
        """Return `score_windows`, or 0 outside `active_mask`. See `encode_context` for the rest."""
        context = encode_context(rows[:, None], columns, steps[:, None, None])
        return self.method.score_windows(windows, context, active_mask) * active_mask[..., None]


class PatchEmbedder(nn.Module):
    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def forward(self, patches: Tensor) -> Tensor:
        """Return the embeddings of uint8 `patches`, which do not depend on their context."""
        return self.method.embed(Samples(patches.float(), torch.empty(0)))
