import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from clip_voso import VosoError
from clip_voso.detect.ranking import Ranking
from clip_voso.detect.threshold import Threshold, images_needed
from clip_voso.evaluation.metrics import calibration_error


@pytest.mark.parametrize("seed", range(12))
def test_metrics_equal_scikit_learns_ties_included(seed):
    rng = np.random.default_rng(seed)
    known, unknown = (rng.normal(mean, 1, rng.integers(1, 200)).round(seed % 3) for mean in (1, 0))
    scores, is_id = np.r_[known, unknown], np.r_[np.ones(len(known)), np.zeros(len(unknown))]
    fpr, tpr, _ = roc_curve(is_id, scores, drop_intermediate=False)
    rejected, caught, _ = roc_curve(1 - is_id, -scores, drop_intermediate=False)
    assert Ranking(known, unknown).metrics() == pytest.approx(
        {
            "fpr95": fpr[tpr >= 0.95][0],
            "fpr95_openood": rejected[caught >= 0.95][0],
            "auroc": roc_auc_score(is_id, scores),
            "aupr_in": average_precision_score(is_id, scores),
            "aupr_out": average_precision_score(1 - is_id, -scores),
            "detection_accuracy": ((tpr + 1 - fpr) / 2).max(),
        }
    )


def test_weights_act_as_repeats():
    rng = np.random.default_rng(0)
    (known, unknown), (first, second) = rng.normal(size=(2, 50)), rng.integers(3, size=(2, 50))
    repeated = Ranking(known.repeat(first), unknown.repeat(second)).metrics()
    assert Ranking(known, unknown).metrics(first, second) == pytest.approx(repeated)


def test_calibration_error_by_hand():
    confidence, correct = np.array([1.0, 0.96, 0.5, 0.5]), np.array([True, False, True, True])
    assert calibration_error(confidence, correct) == pytest.approx(0.5 * 0.48 + 0.5 * 0.5)


@pytest.mark.parametrize(("images", "accept"), [(19, 0.95), (199, 0.95), (9, 0.9)])
def test_a_threshold_accepts_its_rate_within_its_interval(images, accept):
    thresholds = [Threshold.fit(scores, accept) for scores in np.random.default_rng(0).random((4000, images))]
    rates = 1 - np.array([threshold.value for threshold in thresholds])
    low, high = thresholds[0].interval()
    assert rates.mean() == pytest.approx(accept, abs=0.004)
    assert np.mean((low <= rates) & (rates <= high)) == pytest.approx(0.95, abs=0.012)


def test_too_few_images_give_no_threshold():
    assert (images_needed(0.95), images_needed(0.99)) == (19, 99)
    assert Threshold.fit(np.arange(18.0), 0.95) is None
    with pytest.raises(VosoError, match="between 0 and 1"):
        images_needed(95)
