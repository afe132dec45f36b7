"""A model's quality on a log of any length. Scores have 16 bits, so their histogram is exact."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tinyforest.common.arrays import Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED
from tinyforest.inference.predictor import CategoryPredictions
from tinyforest.model.schema import Category, CategoryModel, Model, format_category
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.training.metrics import ScoreHistogram
from tinyforest.training.sampling import hash_rows

LABEL_COUNT = 3  # a label is its own column index; UNLABELLED (-1) is the last
MIN_RELIABLE_FAULT_COUNT = 20


@dataclass(frozen=True)
class Evaluation:
    """Counts are of rows, or of windows. A metric is None when the labels do not define it."""

    rows: int
    faults: int
    normals: int
    unlabelled: int  # excluded, unless no row is labelled normal: then they count as normal
    broken: int  # rows with the invalid score
    average_precision: float | None
    auroc: float | None
    detection: float | None
    false_alarms: float | None
    threshold: float | None  # None for a fleet as a whole
    training_rows: int  # rows that leaked from training into the log
    held_out: bool | None  # None when the model stores no rows to compare with
    idle: int = 0  # under --active; in none of the counts above
    idle_faults: int = 0
    category: str = ""
    categories: tuple[Evaluation, ...] = ()
    notes: tuple[str, ...] = ()


class LeakageDetector:
    """Finds training rows in a log by hash. It uses only unique rows: coarse ones repeat by chance."""

    def __init__(self, training_hashes: Ints) -> None:
        hashes, counts = np.unique(training_hashes, return_counts=True)
        copies = 1 + np.bincount(counts, minlength=4)[1:4].argmax()  # above 1 if a log was trained on again
        self._unique_hashes = hashes[counts == copies]
        self._is_matched = np.zeros(len(self._unique_hashes), bool)
        # Good-Turing: a new row equals a unique one as often as a training row is one of a pair.
        paired_count = counts[(counts > copies) & (counts <= 2 * copies)].sum()
        self._match_probability = (paired_count + 2) / max(len(training_hashes), 1)
        self._row_count = 0

    def add_hashes(self, hashes: Ints) -> None:
        """Record the `hashes` of rows of the log."""
        self._row_count += len(hashes)
        if len(self._unique_hashes):
            indices = np.searchsorted(self._unique_hashes, hashes).clip(max=len(self._unique_hashes) - 1)
            self._is_matched[indices[self._unique_hashes[indices] == hashes]] = True

    @property
    def leaked_row_count(self) -> int:
        """The number of training rows found in the log, or 0 if chance explains them."""
        total, matched = len(self._unique_hashes), int(self._is_matched.sum())
        expected = -total * math.expm1(-self._row_count * self._match_probability / max(total, 1))
        variance = min(expected, total - expected)
        is_excess = matched > expected + variance / 2 + 4 * math.sqrt(variance + 1)
        is_complete = matched == total > 0 and (expected / total) ** total < 0.01
        return matched if is_excess or is_complete else 0


class ScoreCounts:
    """A sparse histogram of rows by raw score and label, and the number of alarms for each label."""

    def __init__(self) -> None:
        self.alarm_counts = np.zeros(LABEL_COUNT, np.int64)
        self.idle_counts = np.zeros(LABEL_COUNT, np.int64)
        self._chunks = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]  # (bin indices, counts)
        self._pending_size = 0

    def add_predictions(self, predictions: CategoryPredictions) -> None:
        idle_labels = predictions.features.labels[predictions.idle_mask] % LABEL_COUNT
        self.idle_counts += np.bincount(idle_labels, minlength=LABEL_COUNT)
        predictions = predictions.drop_idle()
        labels = predictions.features.labels % LABEL_COUNT
        self.alarm_counts += np.bincount(labels[predictions.anomaly], minlength=LABEL_COUNT)
        self._append_chunk(predictions.raw * LABEL_COUNT + labels, np.ones(len(labels), np.int64))

    def merge(self, other: ScoreCounts) -> None:
        self.alarm_counts += other.alarm_counts
        self.idle_counts += other.idle_counts
        self._append_chunk(*other._compact_chunks())

    def to_table(self) -> tuple[Ints, Ints]:
        """The distinct raw scores in ascending order, and the row counts: scores x labels."""
        bins, counts = self._compact_chunks()
        scores, indices = np.unique(bins // LABEL_COUNT, return_inverse=True)
        table = np.zeros((len(scores), LABEL_COUNT), np.int64)
        table[indices, bins % LABEL_COUNT] = counts
        return scores, table

    def _append_chunk(self, bins: Ints, counts: Ints) -> None:
        self._chunks.append((bins, counts))
        self._pending_size += len(bins) + 32  # a chunk's overhead is about that of 32 entries
        if self._pending_size > 512 + len(self._chunks[0][0]):
            self._compact_chunks()

    def _compact_chunks(self) -> tuple[Ints, Ints]:
        bins, counts = map(np.concatenate, zip(*self._chunks, strict=True))
        distinct_bins, indices = np.unique(bins, return_inverse=True)
        self._chunks, self._pending_size = [(distinct_bins, np.bincount(indices, counts).astype(np.int64))], 0
        return self._chunks[0]


class Evaluator:
    """Accumulates the predictions of `model` into an Evaluation, in bounded memory."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._counts: dict[Category, ScoreCounts] = {}
        self._untrained_counts = ScoreCounts()  # of all unknown and untrained categories
        self._leakage_detectors: dict[Category, list[LeakageDetector]] = {}

    def add_predictions(self, predictions: CategoryPredictions) -> None:
        category, category_model = predictions.category, predictions.category_model
        if not isinstance(category_model, CategoryModel):
            self._untrained_counts.add_predictions(predictions)
            return
        if category not in self._counts:
            self._counts[category] = ScoreCounts()
            self._leakage_detectors[category] = _create_leakage_detectors(category_model)
        self._counts[category].add_predictions(predictions)
        for leakage_detector in self._leakage_detectors[category]:
            leakage_detector.add_hashes(hash_rows(predictions.features.values))

    def pool_counts(self) -> ScoreCounts:
        pooled = ScoreCounts()
        for counts in (*self._counts.values(), self._untrained_counts):
            pooled.merge(counts)
        return pooled

    def compute_evaluation(self) -> Evaluation:
        category_models = [each for each in self._model.trained_categories if each.category in self._counts]
        results = tuple(map(self._evaluate_category, category_models))
        if not any(result.rows for result in results):
            raise TinyforestError(
                "the data has no row or whole window that this model scores: check the file"
            )
        if not self._model.options.category:
            return replace(results[0], notes=tuple(_generate_notes(results[0])))
        has_reservoirs = all(each.reservoir for each in category_models)
        leaked_count = sum(result.training_rows for result in results)
        overall = _compute_metrics(self.pool_counts(), None, leaked_count, has_reservoirs)
        notes = _generate_notes(overall, int(self._untrained_counts.alarm_counts.sum()))
        return replace(overall, categories=results, notes=tuple(notes))

    def _evaluate_category(self, category_model: CategoryModel) -> Evaluation:
        category, threshold = category_model.category, category_model.threshold / INVALID_SCORE
        leaked_count = max((each.leaked_row_count for each in self._leakage_detectors[category]), default=0)
        result = _compute_metrics(
            self._counts[category], threshold, leaked_count, bool(category_model.reservoir)
        )
        return replace(result, category=format_category(category))


def evaluate_predictions(model: Model, predictions: Iterable[CategoryPredictions]) -> Evaluation:
    """The quality of `model`, from its `predictions` on a log. A log without labels counts as healthy."""
    evaluator = Evaluator(model)
    for batch_predictions in predictions:
        evaluator.add_predictions(batch_predictions)
    return evaluator.compute_evaluation()


def choose_normal_label(table: Ints) -> int:
    """NORMAL, or UNLABELLED if no row of `table` (scores x labels) is labelled normal."""
    return NORMAL if table[:, NORMAL].any() else UNLABELLED


def _create_leakage_detectors(category_model: CategoryModel) -> list[LeakageDetector]:
    """One for the reservoir, and one for each log that selected the trees."""
    reservoir_hashes = [hash_rows(category_model.reservoir.values)] if category_model.reservoir else []
    return [LeakageDetector(hashes) for hashes in (*reservoir_hashes, *category_model.row_hashes)]


def _compute_metrics(
    counts: ScoreCounts, threshold: float | None, leaked_count: int, has_reservoir: bool
) -> Evaluation:
    scores, table = counts.to_table()
    totals, normal = table.sum(axis=0).tolist(), choose_normal_label(table)
    histogram = ScoreHistogram(table[:, FAULT].astype(float), table[:, normal].astype(float))
    has_both_classes = totals[FAULT] and totals[normal]
    return Evaluation(
        rows=sum(totals),
        faults=totals[FAULT],
        normals=totals[NORMAL],
        unlabelled=totals[UNLABELLED],
        broken=int(table[scores == INVALID_SCORE].sum()),
        average_precision=histogram.average_precision if has_both_classes else None,
        auroc=histogram.auroc if has_both_classes else None,
        detection=int(counts.alarm_counts[FAULT]) / totals[FAULT] if totals[FAULT] else None,
        false_alarms=int(counts.alarm_counts[normal]) / totals[normal] if totals[normal] else None,
        threshold=threshold,
        training_rows=leaked_count,
        held_out=False if leaked_count else has_reservoir or None,
        idle=int(counts.idle_counts.sum()),
        idle_faults=int(counts.idle_counts[FAULT]),
    )


def _generate_notes(evaluation: Evaluation, untrained_row_count: int = 0) -> Iterator[str]:
    if evaluation.held_out is None:
        yield "The model stores no training rows to compare with: the metrics are valid only on a new log."
    elif not evaluation.held_out:
        yield (
            f"Not held out: the model was trained on at least {evaluation.training_rows:,} of these rows,"
            " so the metrics are optimistic. Evaluate on a later log."
        )
    if evaluation.unlabelled and evaluation.normals:
        yield f"Unlabelled rows are excluded: {evaluation.unlabelled:,}."
    elif evaluation.unlabelled and evaluation.faults:
        yield "No row is labelled normal, so unlabelled ones count as normal, even any fault among them."
    elif evaluation.unlabelled:
        yield "No row has a label, so every alarm counts as false. Mark any faults with --label."
    if 0 < evaluation.faults < MIN_RELIABLE_FAULT_COUNT:
        yield f"With fewer than {MIN_RELIABLE_FAULT_COUNT} faults, detection is only a rough estimate."
    if evaluation.idle:
        faults = f", with {evaluation.idle_faults:,} labelled as faults" * bool(evaluation.idle_faults)
        yield f"Idle under --active, and so excluded: {evaluation.idle:,}{faults}."
    if untrained_row_count:
        yield f"Rows of categories that have no detector count as alarms: {untrained_row_count:,}."
