import itertools

import numpy as np
import pytest

from tests.training.scenarios import (
    UNO_BUDGET,
    create_context,
    fit_detector,
    mask_labels,
    measure_precision,
    run_selector,
    score_rows,
    simulate_log,
    simulate_normal_rows,
)
from tinyforest.codegen.budget import Budget
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.training.selection import BudgetTooSmallError

ROWS, TRUTH = simulate_log(0)
LABELS = mask_labels(TRUTH)
TEST_ROWS, TEST_TRUTH = TEST_SET = simulate_log(1)


@pytest.fixture(scope="module")
def greedy_model():
    return run_selector("greedy", create_context(ROWS, LABELS, UNO_BUDGET))


@pytest.fixture(scope="module")
def unlabelled_greedy_model():
    return run_selector("greedy", create_context(ROWS, None, UNO_BUDGET))


@pytest.fixture(scope="module")
def unsupervised_model():
    return run_selector("none", create_context(ROWS))


def test_greedy_in_2_kb_outperforms_tiws_without_budget(greedy_model):
    tiws_model = run_selector("tiws", create_context(ROWS, LABELS))
    assert UNO_BUDGET.fits(greedy_model)
    assert measure_precision(greedy_model, *TEST_SET) > measure_precision(tiws_model, *TEST_SET) + 0.1


def test_greedy_detects_fault_types_absent_from_labels(greedy_model, unsupervised_model):
    precisions = []
    for column, reading in itertools.product(range(2, 6), (-4.5, 4.5)):
        rows, truth = simulate_normal_rows(2, 3000), np.arange(3000) < 100
        rows[truth, column] = reading
        precisions.append(
            [measure_precision(model, rows, truth) for model in (greedy_model, unsupervised_model)]
        )
    greedy, unsupervised = np.mean(precisions, axis=0)
    assert greedy > max(0.5, 2 * unsupervised)


def test_greedy_scores_have_the_isolation_forest_scale(greedy_model):
    scores = score_rows(greedy_model, TEST_ROWS) / INVALID_SCORE
    assert 0.3 < np.median(scores[TEST_TRUTH == 0]) < 0.45 < np.median(scores[TEST_TRUTH == 1])


@pytest.mark.parametrize(
    "labels",
    [
        mask_labels(TRUTH, 0.05),
        np.where(np.arange(len(TRUTH)) == TRUTH.argmax(), 1, -1),
        np.where(LABELS == 1, 1, -1),
    ],
    ids=["5%", "one fault", "only faults"],
)
def test_few_labels_improve_precision(labels, unlabelled_greedy_model):
    model = run_selector("greedy", create_context(ROWS, labels, UNO_BUDGET))
    assert measure_precision(model, *TEST_SET) > measure_precision(unlabelled_greedy_model, *TEST_SET)


def test_greedy_without_labels_correlates_with_unsupervised_forest(
    unlabelled_greedy_model, unsupervised_model
):
    scores = [score_rows(model, TEST_ROWS) for model in (unlabelled_greedy_model, unsupervised_model)]
    assert np.corrcoef(scores)[0, 1] > 0.8


def test_greedy_stops_early_on_separable_data():
    rows, truth = simulate_log(0, 5000, 0.1)
    rows[truth == 1, 2] += 8
    budget = Budget("avr", flash=16_384)
    assert budget.estimate_cost(run_selector("greedy", create_context(rows, truth, budget))).flash < 2048


def test_given_forest_is_pruned_without_growing_trees(unsupervised_model):
    given = unsupervised_model.forest
    model = run_selector("greedy", create_context(ROWS, LABELS, UNO_BUDGET, given))
    selected, available = (
        set(forest.splits.threshold[forest.topology.is_split]) for forest in (model.forest, given)
    )
    assert selected < available
    assert UNO_BUDGET.fits(model)
    assert measure_precision(model, *TEST_SET) > measure_precision(unsupervised_model, *TEST_SET) + 0.2


def test_greedy_respects_cycle_budget():
    budget = Budget("avr", cycles=2500)
    assert (
        1800
        < budget.estimate_cost(run_selector("greedy", create_context(ROWS, LABELS, budget))).cycles
        <= 2500
    )


@pytest.mark.parametrize("kind", ["standard", "extended", "pairwise"])
@pytest.mark.parametrize("method", ["greedy", "tiws", "none"])
def test_budget_error_reports_a_sufficient_budget(method, kind):
    def fit_within(flash):
        context = create_context(ROWS[:400], TRUTH[:400], Budget("avr", flash=flash), kind=kind, trees=8)
        return fit_detector(context, method=method)[0]

    with pytest.raises(BudgetTooSmallError) as error:
        fit_within(100)
    min_flash = error.value.minimum_cost.flash
    assert f"the smallest that works is --flash {min_flash}" in str(error.value)
    assert UNO_BUDGET.estimate_cost(fit_within(min_flash)).flash <= min_flash
    if kind != "pairwise":  # pairwise trees shrink with the budget
        with pytest.raises(BudgetTooSmallError):
            fit_within(min_flash - 1)


def test_curves_extend_past_the_budget_without_changing_the_model():
    context = create_context(ROWS, LABELS, Budget("avr", flash=900))
    (expected, _), (model, metrics) = fit_detector(context), fit_detector(context, compute_curves=True)
    assert np.array_equal(score_rows(model, ROWS), score_rows(expected, ROWS))
    assert model.threshold == expected.threshold
    curve, ranking = metrics.flash_curve, metrics.tree_ranking
    assert UNO_BUDGET.estimate_cost(model).flash in curve.flash
    assert curve.flash[-1] > 1200
    assert curve.average_precision[-1] > curve.average_precision[0]
    assert ranking.best_first[:20].mean() > ranking.worst_first[:20].mean()
    assert ranking.best_first[-1] == ranking.worst_first[-1] == ranking.random_order[-1]
