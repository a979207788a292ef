from math import log

import pytest
import torch
from torch import tensor

from vadcli.baselines import rd_paper
from vadcli.baselines.membership import compute_membership_loss
from vadcli.baselines.svdd import Svdd, clamp_magnitude, compute_soft_boundary_loss
from vadcli.baselines.ulsif import compute_ratio_loss
from vadcli.methods import RdPaperSettings, SvddSettings
from vadcli.networks import rd
from vadcli.networks.protocol import InputSpec

LOGIT_75_PERCENT = log(3)


def test_rd_discriminator_loss():
    logits = tensor([[0.0, 9.0], [LOGIT_75_PERCENT, 0.0]])
    assert rd.compute_discriminator_loss(
        logits, tensor([True]), tolerate_label_noise=False
    ) == pytest.approx((log(2) + log(4 / 3)) / 2 + 0.1 * log(2))


def test_rd_label_noise_tolerance_ignores_outliers_labeled_normal():
    logits = tensor([[9.0, 0.0], [20.0, 20.0]])
    assert rd.compute_discriminator_loss(
        logits, tensor([True]), tolerate_label_noise=False
    ) == pytest.approx(4.5, abs=1e-3)
    assert rd.compute_discriminator_loss(
        logits, tensor([True]), tolerate_label_noise=True
    ) == pytest.approx(0, abs=1e-3)


def test_rd_paper_losses():
    assert rd_paper.compute_discriminator_loss(
        tensor([LOGIT_75_PERCENT]), tensor([0.0])
    ) == pytest.approx(log(4 / 3) + log(2))
    x, reconstruction = tensor([[1.0, 0.0]]), tensor([[0.0, 2.0]])  # a squared error of 5
    mean, log_variance = tensor([[2.0, 0.0]]), tensor([[0.0, log(2)]])  # KL 2, and (1 - ln 2) / 2
    loss = rd_paper.compute_reconstructor_loss(
        tensor([0.0]), x, reconstruction, mean, log_variance, RdPaperSettings()
    )
    assert loss == pytest.approx(log(2) + 4 * 5 + 0.2 * (5 - log(2)) / 4)


def test_svdd_loss_and_collapse_prevention():
    # Distances 1 to 5: the 0.75 quantile is 4, and one of five lies 25 - 16 beyond it.
    assert compute_soft_boundary_loss(tensor([1.0, 4, 9, 16, 25]), nu=0.25) == pytest.approx(
        16 + 9 / 5 / 0.25
    )
    assert clamp_magnitude(tensor([0.02, -0.03, 0.5])).tolist() == pytest.approx([0.1, -0.1, 0.5])
    network = Svdd(SvddSettings(), InputSpec())
    assert not [
        name for name, _ in network.named_parameters() if "bias" in name or "center" in name
    ]


def test_ulsif_ratio_loss():
    normal = tensor([1.0, 2.0])
    assert compute_ratio_loss(normal, tensor([1.0, 2.0]), max_ratio=2) == pytest.approx(
        0.5 * 2.5 - 1.5
    )
    assert compute_ratio_loss(normal, tensor([0.0, 1.0]), max_ratio=2) == pytest.approx(
        0.5 * 1.25 - 1.5
    )


def test_membership_loss():
    logits = tensor([[0.0, LOGIT_75_PERCENT, -LOGIT_75_PERCENT]])
    assert compute_membership_loss(logits, torch.tensor([1])) == pytest.approx(
        0.25**2 + 5 * (0.5**2 + 0.25**2) / 2
    )
