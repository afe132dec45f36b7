"""The distance term's parts, against hand-worked values, NumPy's linear algebra and scikit-learn."""

import numpy as np
import pytest
from sklearn.cluster import KMeans

from tinyforest.common.arrays import NUMBER_TYPES
from tinyforest.distance.clustering import cluster_points, compute_cluster_means
from tinyforest.distance.coding import GRID_THRESHOLDS, MAX_CODE, FeatureCoding
from tinyforest.distance.fitting import HealthyData, fit_distance_term
from tinyforest.distance.term import DistanceTerm, compute_log2
from tinyforest.distance.whitening import fit_whitening


def test_score_matches_hand_worked_values():
    coding = FeatureCoding(*np.array([[4, 0], [160, -5], [-512, -64], [512, 64]]))
    features, weights = np.array([[0, 0], [1, 0]]), np.array([[64, 0], [127, -32]])
    term = DistanceTerm(coding, features, weights, np.array([[0, 0], [20, 0]]), np.array([64, 128]), 1000, 3)
    codes = coding.encode(np.array([[12.5, 7.9], [10.0, 99.0]]))
    assert codes.tolist() == [[40, 12], [0, 104]]
    # Whitened: (20, 1). Distances: 4 + 401 and (4 + 1) * 2. log2(10) in 256ths is 3 * 256 + 64.
    overshoot = coding.compute_overshoot(codes).sum(axis=1)
    scores = term.compute_scores(codes, overshoot, np.array([7, 7]))
    assert scores.tolist() == [1000 + 8 * 832 - 21, 57344 + 40 // 4]


def test_logarithm_is_monotonic_and_within_a_tenth_of_an_octave():
    values = np.unique(np.geomspace(1, 2**24 - 1, 5000).astype(np.int64))
    logarithms = compute_log2(values)
    assert (np.diff(logarithms) >= 0).all()
    assert abs(logarithms / 256 - np.log2(values)).max() < 0.1


@pytest.mark.parametrize("type_name", NUMBER_TYPES)
def test_first_key_is_the_lowest_value_with_that_code(type_name):
    rng, number_type = np.random.default_rng(0), NUMBER_TYPES[type_name]
    center, reach = rng.normal(0, 300, 200), 10 ** rng.uniform(-1, 3.5, 200)
    coding = FeatureCoding.fit(center, center - reach, center + reach, reach / 10)
    features, codes = np.arange(200), rng.choice(GRID_THRESHOLDS[40:-40], 200)
    keys = coding.find_first_keys(number_type, features, codes)
    assert (coding.encode(number_type.from_keys(keys)[None]) >= codes).all()
    assert (coding.encode(number_type.from_keys(keys - 1)[None]) < codes).all()


def test_non_finite_values_have_no_valid_code():
    coding = FeatureCoding.fit(*np.array([[0.0], [-1.0], [1.0], [0.2]]))
    assert (abs(coding.encode(np.array([[np.nan], [np.inf], [-np.inf], [3e38]]))) > MAX_CODE).all()


def test_whitening_with_every_weight_gives_the_mahalanobis_distance():
    covariance = np.array([[1, 0.9, 0.5], [0.9, 1, 0.7], [0.5, 0.7, 1]])
    matrix = fit_whitening(covariance, 10**6, 9)
    np.testing.assert_allclose(matrix.T @ matrix, np.linalg.inv(covariance))


def test_whitening_spends_a_single_weight_on_the_strongest_relation():
    covariance = np.eye(4)
    covariance[[0, 1], [1, 0]], covariance[[2, 3], [3, 2]] = 0.5, 0.95
    off_diagonal = np.argwhere(fit_whitening(covariance, 1000, 1) * (1 - np.eye(4)))
    assert sorted(off_diagonal.ravel()) == [2, 3]


def test_clusters_have_five_rows_and_nearly_the_inertia_of_scikit_learn():
    points = np.random.default_rng(0).standard_t(3, (1500, 3))
    clusters = cluster_points(points, 40, 5, np.random.default_rng(0))
    inertia = ((points - compute_cluster_means(points, clusters)[clusters]) ** 2).sum()
    assert np.bincount(clusters).min() >= 5
    assert inertia < 2 * KMeans(n_clusters=40, n_init=1, random_state=0).fit(points).inertia_


@pytest.mark.parametrize("max_bytes", [12, 40, 400])
def test_fitted_term_satisfies_its_budget(max_bytes):
    def fits_budget(term):
        return 2 * np.count_nonzero(term.term_weights) + term.prototypes.size <= max_bytes

    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 4)).cumsum(axis=1) + 9 * rng.integers(3, size=(600, 1))
    data = HealthyData(rows, np.zeros((1, 4)), np.full(4, -40.0), np.full(4, 60.0))
    assert fits_budget(fit_distance_term(data, np.arange(4), fits_budget, rng))
