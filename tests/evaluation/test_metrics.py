import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vadcli
from tests.helpers import store_result
from vadcli.evaluation.localization import compute_localization_metrics, compute_pixel_score
from vadcli.evaluation.metrics import compute_roc


def test_auc_and_eer_match_manual_calculation():
    # The anomalous frame scores higher in five of six pairs. The true positive rate is 1/2 up to
    # a false positive rate of 1/3, where it rises through the equal-error line.
    roc = compute_roc(np.array([0, 0, 1, 0, 1], bool), np.array([1, 2, 3, 4, 5]))
    assert (roc.auc, roc.eer) == pytest.approx((5 / 6, 1 / 3))
    tied = compute_roc(np.array([0, 1], bool), np.array([1, 1]))
    assert (tied.auc, tied.eer) == (0.5, 0.5)
    assert compute_roc(np.ones(3, bool), np.arange(3)) is None


@given(st.lists(st.integers(0, 9), min_size=1), st.lists(st.integers(0, 9), min_size=1))
def test_auc_is_fraction_of_correctly_ordered_pairs(normal, anomalous):
    ground_truth, scores = (
        np.repeat([False, True], [len(normal), len(anomalous)]),
        np.array(normal + anomalous),
    )
    roc = compute_roc(ground_truth, scores)
    assert roc.auc == pytest.approx(np.sign(np.subtract.outer(anomalous, normal)).mean() / 2 + 0.5)
    assert compute_roc(ground_truth, -scores).eer == pytest.approx(1 - roc.eer)


def test_rates_and_event_counts_match_manual_calculation(tmp_path):
    scores = np.zeros(200)
    scores[15:30] = scores[100:110] = 2
    store_result("results", "/a.mp4", scores.tolist())
    (tmp_path / "labels.csv").write_text("clip,start_frame,end_frame\na,10,29\na,160,179\n")
    evaluation = vadcli.evaluate("labels.csv")
    assert (evaluation.hit_rate, evaluation.false_alarm_rate) == (15 / 40, 10 / 160)
    assert (evaluation.event_recall, evaluation.mean_delay_s, evaluation.false_events) == (
        0.5,
        0.5,
        1,
    )
    assert evaluation.false_events_per_hour == pytest.approx(3600 / 16)
    assert evaluation.picture.read_bytes().startswith(b"\x89PNG")


def test_pixel_score_requires_40_percent_of_mask():
    cell_scores = np.arange(10, dtype=np.float32)[None]
    assert compute_pixel_score(cell_scores, cell_scores >= 0) == 6
    assert compute_pixel_score(cell_scores, cell_scores < 5) == 3
    assert compute_pixel_score(cell_scores, cell_scores < 0) == 9


def test_rbdc_and_tbdc_match_manual_calculation():
    def create_frame(inside_score, outside_score, anomalous=True):
        cell_scores, mask = np.zeros((10, 10), np.float32), np.zeros((10, 10), bool)
        cell_scores[:3, :3], cell_scores[8:, 8:], mask[:3, :3] = (
            inside_score,
            outside_score,
            anomalous,
        )
        return cell_scores, mask

    # Threshold 3 detects one of two regions, 2 adds two false positives in four frames, and
    # 1 detects the other region.
    frames = [
        create_frame(3, 0),
        create_frame(1, 0),
        create_frame(0, 2, False),
        create_frame(0, 2, False),
    ]
    metrics = compute_localization_metrics([frames], np.array([3, 2, 1]))
    assert (metrics.rbdc, metrics.tbdc, metrics.pixel_roc.auc) == pytest.approx((0.75, 1, 0.5))
