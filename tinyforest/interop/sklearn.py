"""Reads a fitted scikit-learn IsolationForest or PyOD IForest, without importing either library."""

from typing import Any

import numpy as np

from tinyforest.common import limits
from tinyforest.common.arrays import Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.forest.forest import average_path_length
from tinyforest.forest.splits import AxisSplits
from tinyforest.forest.topology import TreeTopology
from tinyforest.interop.importing import ImportedForest, build_forest, convert_float32_thresholds


def read_sklearn(estimator: Any) -> ImportedForest:
    """Convert `estimator`, a fitted `IsolationForest` or PyOD `IForest`, preserving every split."""
    threshold_shift = 0.0
    if _is_instance_of(estimator, "IForest"):
        if not hasattr(estimator, "threshold_"):
            raise TinyforestError("this IForest has no trees: call its fit() first")
        # PyOD alarms where scikit-learn's negated decision function exceeds its own threshold.
        estimator, threshold_shift = estimator.detector_, float(estimator.threshold_)
    _validate_estimator(estimator)
    trees = [member.tree_ for member in estimator.estimators_]
    node_counts = np.array([tree.node_count for tree in trees])
    roots = np.cumsum(node_counts) - node_counts

    def concatenate_field(field: str) -> Any:
        return np.concatenate([getattr(tree, field) for tree in trees])

    left, right = (
        np.where(children < 0, -1, children + np.repeat(roots, node_counts))
        for children in map(concatenate_field, ("children_left", "children_right"))
    )
    topology, node_order = TreeTopology.from_links(roots, left, right)
    thresholds = convert_float32_thresholds(concatenate_field("threshold"))
    splits = AxisSplits(_get_node_features(estimator), thresholds).take(node_order)
    sample_counts = concatenate_field("n_node_samples").astype(np.int64)[node_order]
    feature_count = int(estimator.n_features_in_)
    normaliser = float(average_path_length(estimator.max_samples_))
    forest = build_forest(
        feature_count, normaliser, topology, splits, sample_counts, average_path_length(sample_counts)
    )
    names = tuple(map(str, estimator.feature_names_in_)) if hasattr(estimator, "feature_names_in_") else None
    return ImportedForest(forest, names, threshold_shift - float(estimator.offset_))


def _is_instance_of(estimator: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(estimator).__mro__)


def _validate_estimator(estimator: Any) -> None:
    if not _is_instance_of(estimator, "IsolationForest"):
        raise TinyforestError(
            f"cannot import a {type(estimator).__name__}: pass a fitted IsolationForest or PyOD IForest"
        )
    if not hasattr(estimator, "estimators_features_"):
        raise TinyforestError("this IsolationForest has no scikit-learn trees: call its fit() first")
    if estimator.max_samples_ < 2:
        raise TinyforestError("this IsolationForest has one row per tree: fit it with max_samples >= 2")
    limits.require_at_most(len(estimator.estimators_), limits.MAX_TREES, "trees", "lower n_estimators")
    limits.require_at_most(estimator.n_features_in_, limits.MAX_COLUMNS, "columns", "fit it on fewer")


def _get_node_features(estimator: Any) -> Ints:
    """Return each node's column index. A tree fitted on a subset of the columns indexes that subset."""
    features = []
    for member, subset in zip(estimator.estimators_, estimator.estimators_features_, strict=True):
        indices = np.maximum(member.tree_.feature, 0)
        features.append(subset[indices] if len(subset) < estimator.n_features_in_ else indices)
    return np.concatenate(features).astype(np.int64)
