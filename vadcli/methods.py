"""The registry of methods and their settings. It does not import torch, so --help is fast."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from vadcli.errors import UsageError
from vadcli.settings import Settings, declare_setting, format_option_name

if TYPE_CHECKING:
    from vadcli.networks.protocol import InputSpec, Method

DEFAULT_METHOD = "rd"
DEFAULT_BACKBONE, NO_BACKBONE = "timm/mobilenetv3_small_100.lamb_in1k", "none"
AUXILIARY_DATA_HELP = {
    "unlabeled": "Data that may contain anomalies.",
    "reference": "Unrelated images, one subdirectory per class.",
}


def _declare_steps(default: int) -> Any:
    return declare_setting(default, "Training steps.", min_value=1)


@dataclass(frozen=True)
class RdSettings(Settings):
    steps: int = declare_setting(
        6000, "Training steps; on stills, a sixth as many are taken.", min_value=1
    )
    score: str = declare_setting(
        "drx",
        "D(R(x)), D(x) with a D trained without R, or the reconstruction error.",
        choices=("drx", "dx", "error"),
    )
    backbone: str = declare_setting(
        DEFAULT_BACKBONE, "Pretrained network: a name on Hugging Face, a directory, or none."
    )


@dataclass(frozen=True)
class RdPaperSettings(Settings):
    steps: int = declare_setting(
        2000, "Training steps: half adversarial, half for D alone.", min_value=1
    )
    score: str = declare_setting(
        "drx",
        "D(R(x)), D(x), the reconstruction error, or the latent's negative log-likelihood.",
        choices=("drx", "dx", "error", "latent"),
    )
    networks: str = declare_setting(
        "small",
        "Two layers around a latent map, or the paper's four around a vector.",
        choices=("small", "paper"),
    )
    width: int = declare_setting(
        16, "Channels of R's first layer; the paper has 64.", min_value=1, max_value=256
    )
    latent: int = declare_setting(
        16, "Channels of the latent map, or length of the vector.", 1, 4096
    )
    noise: float = declare_setting(
        0.1, "Maximum sigma of the noise on R's input, which spans -1 to 1."
    )
    warp: float = declare_setting(0.5, "Sigma of the warp of R's input while D learns alone.")
    reconstruction_weight: float = declare_setting(
        4.0, "Weight of the reconstruction error in R's loss."
    )
    kl_weight: float = declare_setting(0.2, "Weight of the KL term; 0 gives the model of 2018.")
    rho: float = declare_setting(
        0.0005, "Mean squared reconstruction error under which R may stop."
    )


@dataclass(frozen=True)
class SvddSettings(Settings):
    steps: int = _declare_steps(600)
    pretrain_steps: int = declare_setting(1500, "Steps of training as an autoencoder first.")
    objective: str = declare_setting(
        "one-class", "The loss to minimize.", choices=("one-class", "soft-boundary")
    )
    nu: float = declare_setting(
        0.1, "Fraction of samples allowed outside a soft boundary.", 1e-4, 1
    )
    latent: int = declare_setting(32, "Dimension of the embedding.", min_value=1, max_value=4096)


@dataclass(frozen=True)
class UlsifSettings(Settings):
    steps: int = _declare_steps(800)
    max_ratio: float = declare_setting(2.0, "Upper bound of the density ratio.", min_value=1.01)


@dataclass(frozen=True)
class MembershipSettings(Settings):
    steps: int = _declare_steps(600)
    membership_weight: float = declare_setting(1.0, "Weight of the membership loss; 0 disables it.")
    backbone: str = declare_setting(
        "", "Pretrained network to start from: a name on Hugging Face, or a directory."
    )


@dataclass(frozen=True)
class MethodEntry:
    summary: str
    settings_class: type[Settings]
    video_class_path: str | None
    """The video network as `module:class`, relative to `vadcli`; None if video is unsupported."""
    image_class_path: str
    """The image network, in the same notation."""
    required_datasets: tuple[str, ...] = ()
    """The auxiliary datasets that the method requires."""
    optional_datasets: tuple[str, ...] = ()
    """The auxiliary datasets that the method accepts but does not require."""
    uses_classes: bool = False
    """Whether the subdirectories of the normal data are classes."""
    video_reasons: tuple[str, ...] = ("unusual",)
    """`Method.reasons` of the video network."""

    def get_network_class(self, is_image_model: bool) -> "type[Method]":
        class_path = self.image_class_path if is_image_model else self.video_class_path
        network_class: type[Method] = resolve_name(f"vadcli.{class_path}")
        return network_class

    def build_network(self, settings: Settings, input_spec: "InputSpec") -> "Method":
        return self.get_network_class(input_spec.is_image_model)(settings, input_spec)


METHODS = {
    "rd": MethodEntry(
        "R+D against synthetic anomalies",
        RdSettings,
        "networks.rd:Rd",
        "images.rd:ImageRd",
        video_reasons=("fast", "unfamiliar"),
    ),
    "rd-paper": MethodEntry(
        "R+D as published",
        RdPaperSettings,
        "baselines.rd_paper:RdPaper",
        "baselines.rd_paper:RdPaper",
    ),
    "svdd": MethodEntry("Deep SVDD", SvddSettings, "baselines.svdd:Svdd", "baselines.svdd:Svdd"),
    "ulsif": MethodEntry(
        "density ratio",
        UlsifSettings,
        "baselines.ulsif:Ulsif",
        "baselines.ulsif:Ulsif",
        required_datasets=("unlabeled",),
    ),
    "membership": MethodEntry(
        "several known classes of stills",
        MembershipSettings,
        None,
        "baselines.membership:Membership",
        optional_datasets=("reference",),
        uses_classes=True,
    ),
}


def validate_method_settings(
    method: str,
    is_image_model: bool,
    data_paths: Mapping[str, object],
    provided_settings: Mapping[str, Any],
) -> Settings:
    """Return the method's settings, or raise UsageError for an unsupported or missing option."""
    if method not in METHODS:
        raise UsageError(f"--method must be one of {', '.join(METHODS)}, not {method}")
    entry = METHODS[method]
    if not is_image_model and not entry.video_class_path:
        raise UsageError(f"the method {method} is for still images; add --stills")
    supported_names = {setting.name for setting in fields(entry.settings_class)} | {
        *entry.required_datasets,
        *entry.optional_datasets,
    }
    for name in [*provided_settings, *(name for name, paths in data_paths.items() if paths)]:
        if name not in supported_names:
            raise UsageError(f"the method {method} does not use {format_option_name(name)}")
    for name in entry.required_datasets:
        if not data_paths[name]:
            raise UsageError(f"the method {method} needs {format_option_name(name)} PATH")
    return entry.settings_class(**provided_settings)
