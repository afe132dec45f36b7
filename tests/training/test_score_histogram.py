import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from tinyforest.model.metrics import ScoreDistribution
from tinyforest.training.metrics import ScoreHistogram


def test_tied_scores_count_as_one_threshold():
    histogram = ScoreHistogram.from_scores(
        np.array([9, 5, 5, 5, 1]), np.array([True, True, False, False, False])
    )
    assert histogram.average_precision == pytest.approx(1 / 2 * 1 + 1 / 2 * 2 / 4)
    assert histogram.auroc == pytest.approx((3 + 2) / 6)


@pytest.mark.parametrize("seed", range(10))
def test_weighted_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    scores, truth, weights = rng.integers(-20, 3**seed, 200), rng.random(200) < 0.2, rng.uniform(1, 9, 200)
    histogram = ScoreHistogram.from_scores(scores, truth, weights)
    expected_precision = average_precision_score(truth, scores, sample_weight=weights)
    assert histogram.average_precision == pytest.approx(expected_precision)
    assert histogram.auroc == pytest.approx(roc_auc_score(truth, scores, sample_weight=weights))


def test_score_distribution_converts_between_levels_and_thresholds():
    scores = ScoreDistribution.from_scores(np.arange(1, 10_001), np.ones(10_000))
    assert [scores.get_quantile(level) for level in (0, 0.5, 0.975, 0.999, 1)] == [
        1,
        5000,
        9750,
        9990,
        10_000,
    ]
    assert [scores.get_fraction_above(raw) for raw in (0, 9750, 10_000)] == pytest.approx([1, 0.025, 0])
