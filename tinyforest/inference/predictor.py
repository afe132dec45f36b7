"""The scoring loop that the Python API, the command line and Spark share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from tinyforest.common.arrays import Bools, Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import Batch, group_by_category
from tinyforest.data.table import Table
from tinyforest.data.timing import is_recording_note
from tinyforest.distance.term import OUT_OF_RANGE_SCORE
from tinyforest.features.activity import IDLE_SCORE
from tinyforest.inference.annotations import describe_range_alarms, explain_rows
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.inference.routing import CategoryBatch, CategoryRouter, limit_batch_size, open_data
from tinyforest.model.schema import Category, CategoryEntry, CategoryModel, Model, format_category
from tinyforest.quantization.integer_model import INVALID_SCORE

NO_CATEGORY = "none"  # `best_fit` of a row that alarms under every category
IDLE_REASON = "idle"
ALARM_PENALTY = 2  # exceeds the range of scaled scores, so a category that accepts a row ranks first

type Annotation = dict[int, str]  # text by prediction index, for the predictions that have any


@dataclass(frozen=True)
class CategoryPredictions:
    """One prediction per row of a category in a batch, or per window that ends in the batch."""

    category: Category
    category_model: CategoryEntry | None  # None for a category that is not in the model
    features: Batch
    raw: Ints
    anomaly: Bools

    @property
    def idle_mask(self) -> Bools:
        """Which predictions are idle under `--active`."""
        has_activity = bool(self.category_model and self.category_model.schema.pipeline.activity)
        return (self.raw == IDLE_SCORE) & has_activity

    def drop_idle(self) -> Self:
        """Return the predictions that are not idle."""
        return self.take(np.flatnonzero(~is_idle)) if (is_idle := self.idle_mask).any() else self

    def take(self, rows: Ints) -> Self:
        """Return the predictions at the indices `rows`."""
        return replace(
            self, features=self.features.take(rows), raw=self.raw[rows], anomaly=self.anomaly[rows]
        )

    def get_reasons(self) -> Annotation:
        """Return the cause of each INVALID_SCORE and each alarm outside the alarm limits, or IDLE_REASON."""
        entry, min_score = self.category_model, INVALID_SCORE
        if isinstance(entry, CategoryModel) and entry.distance:
            min_score = max(OUT_OF_RANGE_SCORE, entry.threshold + 1)
        idle_reasons = dict.fromkeys(np.flatnonzero(self.idle_mask).tolist(), IDLE_REASON)
        invalid = np.flatnonzero(self.raw >= min_score)
        if not len(invalid):
            return idle_reasons
        positions = self.features.positions[invalid].tolist()
        reasons = zip(invalid.tolist(), positions, self._describe_invalid_rows(invalid), strict=True)
        return idle_reasons | {
            row: self.features.errors.get(position, reason) for row, position, reason in reasons
        }

    def get_explanations(self) -> Annotation:
        """Return the result of `explain_rows` for each alarm."""
        if not isinstance(self.category_model, CategoryModel):
            return {}
        alarms = np.flatnonzero(self.anomaly)
        explanations = explain_rows(self.category_model.integer_model, self.features.take(alarms))
        return dict(zip(alarms.tolist(), explanations, strict=True))

    def _describe_invalid_rows(self, rows: Ints) -> list[str]:
        name, entry = format_category(self.category), self.category_model
        if entry is None:
            return [f"unknown category {name!r}"] * len(rows)
        if not isinstance(entry, CategoryModel):
            return [f"category {name!r} has no detector: {entry.untrained_reason}"] * len(rows)
        return describe_range_alarms(entry.integer_model, self.features.values[rows])


@dataclass(frozen=True)
class BatchPredictions:
    """The predictions of all categories in `batch`. The arrays are in input order."""

    batch: Batch
    by_category: list[CategoryPredictions]
    row_indices: Ints  # into `batch`: every row, or the last row of each window
    raw: Ints
    anomaly: Bools
    annotations: dict[str, Annotation]

    def get_annotation(self, name: str) -> list[str]:
        """Return the annotation `name` of every prediction, empty where there is none."""
        return [self.annotations[name].get(index, "") for index in range(len(self.raw))]


@dataclass
class AlarmCounts:
    """Numbers of predictions and of alarms, by category name."""

    rows: Counter[str] = field(default_factory=Counter)
    anomalies: Counter[str] = field(default_factory=Counter)
    idle: Counter[str] | None = None  # for a model with --active
    invalid_count: int = 0  # alarms with INVALID_SCORE, in all categories

    def add_predictions(self, predictions: CategoryPredictions) -> None:
        name = format_category(predictions.category)
        self.rows[name] += len(predictions.anomaly)
        self.anomalies[name] += int(np.count_nonzero(predictions.anomaly))
        if self.idle is not None:
            self.idle[name] += int(np.count_nonzero(predictions.idle_mask))
        self.invalid_count += int(np.count_nonzero(predictions.anomaly & (predictions.raw == INVALID_SCORE)))

    def list_notes(self) -> list[str]:
        """Return a note on the alarms that no threshold can prevent, if there are any."""
        note = (
            f"{self.invalid_count:,} of {self.anomalies.total():,} anomalies are invalid input (raw "
            f"{INVALID_SCORE}), which alarms at any --threshold: the reason column gives the cause."
        )
        return [note] if self.invalid_count else []

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `score --json` prints."""
        counters = {key: counter for key, counter in vars(self).items() if isinstance(counter, Counter)}
        categories = {
            name: {key: counter[name] for key, counter in counters.items()} for name in sorted(self.rows)
        }
        return {key: counter.total() for key, counter in counters.items()} | {"categories": categories}


class BatchPredictor:
    """Scores one stream of rows with `model`. Window and debounce state carry over between batches.

    `annotations` names the text to compute as well: "reason", "explanation" or "best_fit".
    """

    def __init__(self, model: Model, annotations: Iterable[str] = ()) -> None:
        self.model, self.annotations = model, tuple(annotations)
        self.counts = AlarmCounts(idle=Counter() if model.options.active else None)
        if "best_fit" in self.annotations and not model.options.category:
            raise TinyforestError("--classify needs a model with categories: train one with --category")
        if "explanation" in self.annotations and not all(
            entry.schema.ranges.statistics for entry in model.trained_categories
        ):
            raise TinyforestError(
                "an imported model has no baseline values to explain alarms with: run select on a log"
            )
        create_router = partial(CategoryRouter, model.options, model.pipelines)
        self._router, self._row_count = create_router(), 0
        self._classification_routers = defaultdict[Category, CategoryRouter](create_router)

    def predict_data(self, data: Any, given: Mapping[str, Any] | None = None) -> Iterator[BatchPredictions]:
        """Open `data` with the read options in `given`, ignoring labels, and call `predict_table`."""
        with open_data(self.model, data, given, read_labels=False) as table:
            yield from self.predict_table(table)

    def predict_table(self, table: Table) -> Iterator[BatchPredictions]:
        """Yield the predictions of each batch of `table` as soon as it is read, and add them to `counts`."""
        for batch in limit_batch_size(table.iter_batches(), self.model.options):
            self._row_count += len(batch)
            by_category = [self._predict_category(routed) for routed in self._router.route_batch(batch)]
            annotators: dict[str, Callable[[CategoryPredictions], Annotation]] = {
                "reason": CategoryPredictions.get_reasons,
                "explanation": CategoryPredictions.get_explanations,
            }
            if "best_fit" in self.annotations:
                best_fits = self._classify_batch(batch)
                by_category = _fill_missing_categories(by_category, best_fits)
                annotators["best_fit"] = _create_best_fit_annotator(best_fits)
            for predictions in by_category:
                self.counts.add_predictions(predictions)
            yield _merge_categories(batch, by_category, {name: annotators[name] for name in self.annotations})

    def require_predictions(self, table: Table) -> None:
        """Raise TinyforestError if `table`, which has been read, gave no prediction."""
        if self.counts.rows.total():
            return
        if not self._row_count:
            raise TinyforestError("nothing was scored, since the data has no rows: check the file")
        message = (
            f"nothing was scored, since {self._row_count:,} rows hold no whole window of "
            f"{self.model.options.window}: give a longer recording"
        )
        raise TinyforestError(". ".join([message, *filter(is_recording_note, table.notes)]))

    def _predict_category(self, routed: CategoryBatch) -> CategoryPredictions:
        entry, features = self.model.by_category.get(routed.category), routed.features
        if isinstance(entry, CategoryModel) and routed.stream:
            raw = routed.stream.mark_idle(score_features(entry, features))
            anomaly = routed.stream.debounce(raw > entry.threshold)
        else:
            raw, anomaly = np.full(len(features), INVALID_SCORE), np.ones(len(features), bool)
        return CategoryPredictions(routed.category, entry, features, raw, anomaly)

    def _classify_batch(self, batch: Batch) -> list[CategoryPredictions]:
        """Return each row's prediction under the category that fits it best."""
        options = self.model.options
        # Windows and debouncing depend on earlier rows, so each device needs its own streams.
        device_columns = options.category if options.feature_settings.is_stateful else ()
        return [
            predictions
            for device, rows in group_by_category(batch, device_columns)
            for predictions in self._find_best_fits(self._classification_routers[device], batch.take(rows))
        ]

    def _find_best_fits(self, router: CategoryRouter, batch: Batch) -> Iterator[CategoryPredictions]:
        """Assign each row to the category with the lowest scaled score, among those that do not alarm."""
        best_score, best_index, candidates = np.full(len(batch), np.inf), np.full(len(batch), -1), []
        for index, entry in enumerate(self.model.trained_categories):
            predictions = self._predict_category(router.transform_batch(entry.category, batch))
            # Training centers every distance term on the same score, so those need no scaling.
            min_score = 0 if entry.distance else entry.forest.min_score
            score = (predictions.raw / INVALID_SCORE - min_score) / (1 - min_score)
            score += ALARM_PENALTY * predictions.anomaly
            improved = np.flatnonzero(score < best_score[: len(score)])
            best_score[improved], best_index[improved] = score[improved], index
            candidates.append((improved, predictions.take(improved)))
        for index, (rows, predictions) in enumerate(candidates):
            yield predictions.take(np.flatnonzero(best_index[rows] == index))


def predict_categories(
    model: Model, data: Any, labels: Any = None, given: Mapping[str, Any] | None = None
) -> Iterator[CategoryPredictions]:
    """Yield the predictions on `data` by batch and category, with features and labels.

    `labels` has one value per row; `given` holds read options.
    """
    with open_data(model, data, given, labels=labels) as table:
        predictor = BatchPredictor(model)
        for predictions in predictor.predict_table(table):
            yield from predictions.by_category
        predictor.require_predictions(table)


def score_features(category_model: CategoryModel, features: Batch) -> Ints:
    """Return the raw score, 0 to 65535, of each row of `features`."""
    raw = compute_raw_scores(category_model.integer_model, features.values)
    ranges = category_model.schema.ranges
    if ranges.type_name != "float" and ranges.is_unbounded:  # NaN is cast to an integer that is in range
        raw[~features.get_usable_mask()] = INVALID_SCORE
    return raw


def _fill_missing_categories(
    by_category: list[CategoryPredictions], best_fits: list[CategoryPredictions]
) -> list[CategoryPredictions]:
    """Replace the predictions of rows that have an empty category value with those of their best fit."""
    missing = [
        position for group in by_category if not all(group.category) for position in group.features.positions
    ]
    filled = (fit.take(np.flatnonzero(np.isin(fit.features.positions, missing))) for fit in best_fits)
    return [*(group for group in by_category if all(group.category)), *(f for f in filled if len(f.raw))]


def _create_best_fit_annotator(
    best_fits: list[CategoryPredictions],
) -> Callable[[CategoryPredictions], Annotation]:
    names = {
        position: NO_CATEGORY if anomaly else format_category(fit.category)
        for fit in map(CategoryPredictions.drop_idle, best_fits)
        for position, anomaly in zip(fit.features.positions.tolist(), fit.anomaly.tolist(), strict=True)
    }
    return lambda predictions: {
        index: names.get(position, "")
        for index, position in enumerate(predictions.features.positions.tolist())
    }


def _merge_categories(
    batch: Batch,
    by_category: list[CategoryPredictions],
    annotators: Mapping[str, Callable[[CategoryPredictions], Annotation]],
) -> BatchPredictions:
    empty = np.zeros(0, np.int64)
    positions = np.concatenate([empty, *(group.features.positions for group in by_category)])
    order = np.argsort(positions, kind="stable")
    merged_index = np.empty_like(order)
    merged_index[order] = np.arange(len(order))
    annotations: dict[str, Annotation] = {name: {} for name in annotators}
    offset = 0
    for group in by_category:
        for name, annotate in annotators.items():
            annotations[name] |= {int(merged_index[offset + i]): text for i, text in annotate(group).items()}
        offset += len(group.raw)
    raw = np.concatenate([empty, *(group.raw for group in by_category)])[order]
    anomaly = np.concatenate([empty.astype(bool), *(group.anomaly for group in by_category)])[order]
    row_indices = np.searchsorted(batch.positions, positions[order])
    return BatchPredictions(batch, by_category, row_indices, raw, anomaly, annotations)
