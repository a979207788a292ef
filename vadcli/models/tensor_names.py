"""The names of tensors in model files, and their equivalents in formats 1 and 2."""

from collections.abc import Mapping
from typing import Any

from vadcli.arrays import Array

_RENAMED_PREFIXES = {
    "rd": {
        "r.read": "reconstructor.input_conv",
        "r.mean": "reconstructor.latent_mean",
        "r.log_sigma": "reconstructor.log_sigma",
        "r.paint": "reconstructor.decoder",
        "d.read": "discriminator.input_conv",
        "d.mix": "discriminator.hidden_convs",
        "d.head.seen": "discriminator.head.feature_projection",
        "d.head.place": "discriminator.head.context_modulation",
        "d.head.logits": "discriminator.head.logits",
        "memory": "replay_buffer",
    },
    "rd-images": {
        "r": "reconstructor",
        "d": "discriminator",
        "answer": "classifier",
        "centres": "feature_means",
        "whiteners": "whitening_matrices",
        "gallery.kept": "embedding_index.embeddings",
        "gallery": "embedding_index",
    },
    "rd-paper": {
        "r.encode": "reconstructor.encoder",
        "r.decode": "reconstructor.decoder",
        "d": "discriminator",
    },
    "svdd": {"phi": "encoder", "centre": "center", "span": "input_range"},
    "ulsif": {"logit": "ratio_network"},
    "membership": {"shared": "shared_layers", "known": "class_head", "reference": "reference_head"},
}
"""Old and new module paths per network. The first match applies."""
_RENAMED_INPUT_SPEC_FIELDS = {
    "stills": "is_image_model",
    "channels": "channel_count",
    "side": "side_length",
    "classes": "class_count",
    "reference_classes": "reference_class_count",
    "blueprint": "architecture_config",
}


def rename_network_tensors(
    method: str, is_image_model: bool, tensors: dict[str, Array]
) -> dict[str, Array]:
    """Return `tensors` under the network's `state_dict` names. Current names pass through.

    The names must not include the `motion.` or `network.` prefix of the model file.
    """
    prefixes = _RENAMED_PREFIXES["rd-images" if method == "rd" and is_image_model else method]

    def rename_tensor(name: str) -> str:
        for old_prefix, new_prefix in prefixes.items():
            if f"{name}.".startswith(f"{old_prefix}."):
                return new_prefix + name.removeprefix(old_prefix)
        return name

    return {rename_tensor(name): values for name, values in tensors.items()}


def rename_input_spec_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored `shape` record as `InputSpec` keywords. Current names pass through."""
    return {_RENAMED_INPUT_SPEC_FIELDS.get(name, name): value for name, value in fields.items()}


def select_by_prefix(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Return the tensors named `prefix.*`, without the prefix."""
    start = f"{prefix}."
    return {name.removeprefix(start): v for name, v in tensors.items() if name.startswith(start)}


def add_prefix(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {f"{prefix}.{name}": values for name, values in tensors.items()}
