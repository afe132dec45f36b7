"""The hyperparameters of tree growth, and their validation."""

from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record

DEFAULT_TREE_COUNT = 100
DEFAULT_SAMPLE_COUNT = 256
POOL_TO_SAMPLE_RATIO = 8
MIN_SAMPLES_FROM_POOL = 16


class ForestSettings(Record, frozen=True, eq=True):
    """In `samples` and `max_features` an int is a count and a float a fraction: 1 is one row, 1.0 all."""

    kind: str = "standard"
    trees: int | None = None  # by default 100, or the selector's own candidate count
    samples: int | float | None = None
    max_features: int | float = 1.0
    bootstrap: bool = False
    extension: int | None = None
    scale: bool = True
    nearest: bool = True
    seed: int = 0
    pool: int | None = None  # the number of rows that trees sample from; at least one tree's samples
    store_rows: bool = False  # the integer model keeps those rows themselves, instead of means

    def __post_init__(self) -> None:
        if self.tree_count < 1:
            raise TinyforestError(f"--trees must be 1 or more, got {self.trees}")
        limits.require_at_most(self.tree_count, limits.MAX_TREES, "trees", "lower --trees")
        if not 0 <= self.seed < 2**64:
            raise TinyforestError(f"--seed must be 0 or more and below 2^64, got {self.seed}")
        for option, amount in (("--samples", self.samples), ("--max-features", self.max_features)):
            if amount is not None and not (amount > 0 and (isinstance(amount, int) or amount <= 1)):
                raise TinyforestError(
                    f"{option} must be a positive integer or a fraction up to 1.0, got {amount}"
                )
        for option, is_set, kind in (
            ("--extension", self.extension is not None, "extended"),
            ("--no-scale", not self.scale, "extended"),
            ("--no-nearest", not self.nearest, "pairwise"),
            ("--pool", self.pool is not None, "pairwise"),
            ("--store-rows", self.store_rows, "pairwise"),
        ):
            if is_set and self.kind != kind:
                raise TinyforestError(
                    f"{option} does not apply to {self.kind} forests: remove it, or add --kind {kind}"
                )
        if (self.pool is not None or self.store_rows) and not self.nearest:
            option = "--store-rows" if self.store_rows else "--pool"
            raise TinyforestError(
                f"{option} requires nearest-neighbor leaves: remove it, or remove --no-nearest"
            )
        if self.pool is not None and self.pool < 2:
            raise TinyforestError(f"--pool must be 2 or more, got {self.pool}")

    @property
    def tree_count(self) -> int:
        return DEFAULT_TREE_COUNT if self.trees is None else self.trees

    @property
    def stores_samples(self) -> bool:
        """Whether the leaves contain points: training rows, or means of them."""
        return self.kind == "pairwise" and self.nearest

    def get_samples_per_tree(self, row_count: int) -> int:
        """Resolve `samples` for a training set of `row_count` rows."""
        if row_count < 2:
            raise TinyforestError(
                f"a forest needs at least 2 usable rows, got {row_count}: record a longer log"
            )
        default = min(DEFAULT_SAMPLE_COUNT, row_count)
        if self.pool:  # trees that all hold the whole pool would all find the same nearest neighbor
            default = min(default, self.pool, max(MIN_SAMPLES_FROM_POOL, self.pool // POOL_TO_SAMPLE_RATIO))
        count = default if self.samples is None else _resolve_count(self.samples, row_count)
        if not 2 <= count <= row_count:
            raise TinyforestError(
                f"--samples must give from 2 rows per tree to the {row_count} present, got {count}"
            )
        limits.require_at_most(count, limits.MAX_ROWS_PER_TREE, "rows per tree", "lower --samples")
        limits.require_at_most(
            count * self.tree_count,
            limits.MAX_ROWS_IN_ALL_TREES,
            "rows in all trees",
            "lower --samples or --trees",
        )
        return count

    def get_features_per_tree(self, feature_count: int) -> int:
        """Resolve `max_features` for rows of `feature_count` features."""
        count = max(1, _resolve_count(self.max_features, feature_count))
        if count > feature_count:
            raise TinyforestError(f"--max-features must be at most the {feature_count} present, got {count}")
        return count

    def get_features_per_split(self, feature_count: int) -> int:
        """Return `extension` + 1, by default all of a tree's share of `feature_count` features."""
        available = self.get_features_per_tree(feature_count)
        if self.extension is not None and not 0 <= self.extension < available:
            raise TinyforestError(
                f"--extension must be 0 to {available - 1} with {available} features per tree, "
                f"got {self.extension}"
            )
        return available if self.extension is None else self.extension + 1

    def get_pool_size(self, row_count: int) -> int:
        """Return how many of `row_count` rows the trees sample from."""
        sample_count = self.get_samples_per_tree(row_count)
        requested = max(sample_count, self.pool or POOL_TO_SAMPLE_RATIO * sample_count)
        return min(row_count, requested) if self.stores_samples else row_count


def _resolve_count(amount: int | float, total: int) -> int:
    return amount if isinstance(amount, int) else int(round(amount * total, 6))  # 0.29 * 100 is 28.999...
