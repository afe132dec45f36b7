import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from tests.training.scenarios import create_context, fit_detector, mask_labels, run_selector, simulate_log
from tinyforest.codegen.budget import Budget


@pytest.mark.parametrize("flash", [None, 2500])
@pytest.mark.parametrize("seed", range(2))
def test_tiws_matches_a_direct_implementation_of_the_paper(seed, flash):
    rows, truth = simulate_log(seed, 1500)
    labels, budget = mask_labels(truth), Budget("avr", flash=flash)
    context = create_context(rows, labels, budget, trees=30, seed=seed)
    forest, is_labelled = context.build_unsupervised_forest(), labels >= 0
    path_lengths = context.quantize_forest(forest).compute_tree_values(rows[is_labelled])

    def compute_precision(lengths):
        return round(average_precision_score(truth[is_labelled], -lengths), 12)

    order = np.argsort([-compute_precision(lengths) for lengths in path_lengths], kind="stable")
    _, tree_count = max(
        (compute_precision(path_lengths[order[:count]].sum(axis=0)), count)
        for count in range(1, 31)
        if budget.fits(context.quantize_forest(forest.take_trees(order[:count])))
    )
    expected = context.quantize_forest(forest.take_trees(order[:tree_count])).compute_tree_values(rows)
    assert np.array_equal(run_selector("tiws", context).compute_tree_values(rows), expected)


def test_tiws_keeps_the_longest_prefix_on_a_tie():
    rows = np.zeros((100, 1), np.float32)
    rows[:5] = 1  # every tree isolates these rows
    assert run_selector("tiws", create_context(rows, rows[:, 0], trees=12)).forest.tree_count == 12


def test_tiws_with_one_labelled_class_falls_back_with_a_note():
    rows, truth = simulate_log(0, 300)
    _, metrics = fit_detector(create_context(rows, np.where(truth, 1, -1), trees=10), method="tiws")
    assert metrics.method == "greedy"
    assert any("tiws needs labelled faults and normal rows" in note for note in metrics.notes)
