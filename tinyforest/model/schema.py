"""The records that a model file holds, and the operations that derive one model from another.

A new saved field is one declaration, with a default that means "absent": older files load with it.
"""

from functools import cached_property
from typing import Self

from tinyforest.codegen.budget import Budget
from tinyforest.common.arrays import Bools, Ints, Rows, TypeName
from tinyforest.common.boards import Board, load_board
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record, require
from tinyforest.data.names import format_names
from tinyforest.data.options import SavedDialect
from tinyforest.data.reservoir import Reservoir
from tinyforest.data.timing import Timing
from tinyforest.distance.profile import Profile
from tinyforest.distance.profile_scoring import MIN_PROTOTYPE_ROWS
from tinyforest.distance.term import DistanceTerm
from tinyforest.features.input_types import require_conversion_fits
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import Forest
from tinyforest.model.budgets import get_explicit_budget
from tinyforest.model.hashing import compute_model_hash, get_added_fields
from tinyforest.model.metrics import ValidationMetrics, resolve_threshold
from tinyforest.model.options import Options
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel
from tinyforest.quantization.quantize import INTEGER_MODEL_TYPES, quantize_forest

type Category = tuple[str, ...]  # one value per --category column; () in a model without categories


def format_category(category: Category) -> str:
    """The name of `category` in output and in `--for`."""
    return "/".join(category)


class _CategoryRecord(Record, frozen=True, kw_only=True, tag_field="status"):
    """The fields of trained and untrained categories alike. Of these, only `schema` is hashed."""

    category: Category
    schema: FeatureSchema
    reservoir: Reservoir | None = None  # training rows: never exported
    row_hashes: tuple[Ints, ...] = ()  # of the other logs used for selection: never exported
    last_seen: int | None = None  # Unix time; training leaves it unset, so that its output is reproducible
    notes: tuple[str, ...] = ()  # on the readings, which they quote: never exported
    excluded_count: int = 0  # of the reservoir's `rows_seen`: error codes, and readings outside --range

    def __post_init__(self) -> None:
        require(
            not self.reservoir or self.reservoir.values.shape[1] == len(self.schema.ranges.names),
            "the reservoir's column count does not match the schema",
        )

    def to_shareable(self) -> Self:
        """A copy without training rows, and with the same hash."""
        return self.replace(reservoir=None, row_hashes=(), last_seen=None, notes=())


class UntrainedCategory(_CategoryRecord, frozen=True, kw_only=True, tag="untrained"):
    """A category with too little data for a forest. All of its rows alarm."""

    untrained_reason: str


class CategoryModel(_CategoryRecord, frozen=True, kw_only=True, tag="trained"):
    """The detector of one category. A field added here enters the hash when it is not at its default."""

    forest: Forest
    threshold: int = INVALID_SCORE - 1  # a row alarms when its raw score is above this
    metrics: ValidationMetrics | None = None  # None for an imported forest
    distance: DistanceTerm | None = None  # None for a pure forest

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.threshold < INVALID_SCORE, f"the threshold {self.threshold} is out of range")
        require(self.forest.kind in INTEGER_MODEL_TYPES, f"the forest kind {self.forest.kind!r} is unknown")
        require(
            self.forest.feature_count == len(self.schema.ranges.names),
            "the forest's feature count does not match the schema",
        )
        require(
            not self.distance or len(self.distance.coding.centers) == self.forest.feature_count,
            "the distance term's feature count does not match the schema",
        )

        if self.distance and (learning := self.distance.learning):
            features = {*learning.varying_features, *(feature for feature, _ in learning.quiet_limits)}
            require(
                self.distance.dimension_count
                and features <= set(self.integer_model.computed_features.tolist())
                and (
                    not learning.profile
                    or len(learning.profile.gains) == self.integer_model.profile_space.dimension_count
                ),
                "the learning settings do not match the detector",
            )

    @property
    def profile(self) -> Profile | None:
        """What a unit has learnt, with this detector's threshold."""
        profile = self.integer_model.profile
        return profile and profile.replace(threshold=self.threshold)

    @property
    def tree_count(self) -> int:
        """0 where `forest` is only the bare leaf that stands beside a distance term."""
        return 0 if self.distance and not self.forest.split_count else self.forest.tree_count

    @property
    def prototype_count(self) -> int:
        if profile := self.integer_model.profile:
            return int((profile.row_counts >= MIN_PROTOTYPE_ROWS).sum())
        return len(self.distance.prototypes) if self.distance else 0

    @cached_property
    def integer_model(self) -> IntegerModel:
        return quantize_forest(self.forest, self.schema, self.threshold, self.distance)

    @cached_property
    def model_hash(self) -> str:
        """16 hex digits that identify everything that determines scores and verdicts."""
        added_fields = get_added_fields(
            self, (*_CategoryRecord.__struct_fields__, "forest", "threshold", "metrics")
        )
        return compute_model_hash(self.forest.to_shareable(), self.schema, self.threshold, added_fields)

    def require_no_profile(self) -> None:
        """Raise TinyforestError if this detector has learnt a unit: an export is for every unit."""
        if self.profile:
            raise TinyforestError(
                "this model holds one unit's profile: export the trained model, and give the unit the bytes "
                "from tinyforest learn --save-profile"
            )

    def predict_rows(self, rows: Rows) -> Bools:
        """The verdicts of the NumPy reference on a few `rows` of features, shape (rows, features)."""
        return (
            self.integer_model.compute_raw_scores(self.schema.ranges.number_type.cast(rows)) > self.threshold
        )

    def to_shareable(self) -> Self:
        return super().to_shareable().replace(forest=self.forest.to_shareable())

    def with_threshold(self, threshold: str) -> Self:
        """A copy with the `--threshold` value `threshold`, and the metrics at that threshold."""
        raw = resolve_threshold(threshold, self.integer_model, self.metrics)
        return self.replace(threshold=raw, metrics=self.metrics and self.metrics.with_threshold(raw))


type CategoryEntry = CategoryModel | UntrainedCategory


class Model(Record, frozen=True):
    """The content of a model file: one entry per category, or a single entry with the category ()."""

    columns: tuple[str, ...]
    categories: tuple[CategoryEntry, ...]
    options: Options
    board: Board | None = None  # saved in full, because a custom board file may not accompany the model
    budget: Budget | None = None  # the explicit or implied limits that selection used
    by_position: bool = False  # the column names are generated, so data is matched by index
    notes: tuple[str, ...] = ()
    dialect: SavedDialect = SavedDialect()
    timing: Timing = Timing()

    def __post_init__(self) -> None:
        require(
            self.categories and len(self.by_category) == len(self.categories),
            "categories must be unique and not empty",
        )
        for entry in self.categories:
            require(
                len(entry.category) == len(self.options.category),
                f"category {entry.category} needs one value per --category column",
            )
            require(
                entry.schema.input_ranges.names == self.columns,
                f"the columns of category {entry.category} do not match the model's",
            )

    @cached_property
    def by_category(self) -> dict[Category, CategoryEntry]:
        return {entry.category: entry for entry in self.categories}

    @property
    def trained_categories(self) -> tuple[CategoryModel, ...]:
        return tuple(entry for entry in self.categories if isinstance(entry, CategoryModel))

    @property
    def category_names(self) -> list[str]:
        """The names of the trained categories; empty for a model without categories."""
        return [format_category(entry.category) for entry in self.trained_categories if entry.category]

    @property
    def pipelines(self) -> dict[Category, FeaturePipeline]:
        return {entry.category: entry.schema.pipeline for entry in self.categories}

    @property
    def input_type(self) -> TypeName:
        return self.categories[0].schema.input_ranges.type_name

    @property
    def explicit_budget(self) -> Budget:
        """The limits that the user gave, without implied ones."""
        return get_explicit_budget(self.options, self.board)

    def resolve_board(self, options: Options) -> Board | None:
        """The saved board, unless `options` names a different one."""
        if options.board and options.board != self.options.board:
            return load_board(options.board)
        return self.board

    def find_category(self, name: str) -> CategoryEntry:
        """The entry whose formatted category is `name`."""
        if not self.options.category:
            raise TinyforestError(f"this model has no categories, so none is {name!r}: train with --category")
        matches = [entry for entry in self.categories if format_category(entry.category) == name]
        if len(matches) != 1:
            names = format_names([format_category(entry.category) for entry in self.categories])
            raise TinyforestError(f"no single category is {name!r}: choose one of {names}")
        return matches[0]

    def require_categories(self) -> None:
        """Raise TinyforestError if there are no categories for `--all` to export."""
        if not self.options.category:
            raise TinyforestError("--all needs a model with categories: train with --category, or drop --all")

    def get_single_category(self) -> CategoryModel:
        """The detector of a model without categories."""
        if self.options.category:
            raise TinyforestError("this model has a detector for each category: choose one with --for")
        return _require_trained(self.categories[0])

    def for_category(self, name: str) -> Self:
        """The model of the category `name` alone. Like the device, it scores every row that it is given."""
        entry = _require_trained(self.find_category(name)).replace(category=(), last_seen=None)
        options = self.options.replace(category=(), id=self.options.id + self.options.category)
        return self.replace(categories=(entry,), options=options)

    def with_threshold(self, threshold: str | float) -> Self:
        """A copy with `threshold` as a score (0.6), a scaled score ("0.5s") or a percentile ("95%")."""
        text = str(threshold)
        entries = (
            entry.with_threshold(text) if isinstance(entry, CategoryModel) else entry
            for entry in self.categories
        )
        return self.replace(categories=tuple(entries), options=self.options.replace(threshold=text))

    def require_input_fits(self, type_name: TypeName) -> None:
        """Raise TinyforestError unless the readings that the model was trained on survive `type_name`."""
        is_changed = self.options.override({"input": type_name}).input != self.input_type
        for entry in self.trained_categories if is_changed else ():
            has_readings = entry.schema.pipeline.is_identity
            sample = entry.reservoir.to_sample() if entry.reservoir and has_readings else None
            require_conversion_fits(entry.schema.input_ranges, type_name, sample, entry.predict_rows)

    def with_input(self, type_name: TypeName) -> Self:
        """A copy whose C takes readings of the type `type_name`."""
        options = self.options.override({"input": type_name})
        entries = (entry.replace(schema=entry.schema.with_input_type(type_name)) for entry in self.categories)
        return self.replace(categories=tuple(entries), options=options)

    def to_shareable(self) -> Self:
        """A copy without training rows, notes that may quote them, or local paths."""
        entries = (entry.to_shareable() for entry in self.categories)
        options = self.options.replace(board=self.board and self.board.id)
        return self.replace(categories=tuple(entries), options=options, notes=())


def _require_trained(entry: CategoryEntry) -> CategoryModel:
    if isinstance(entry, UntrainedCategory):
        name = format_category(entry.category)
        raise TinyforestError(f"category {name!r} has no detector: {entry.untrained_reason}")
    return entry
