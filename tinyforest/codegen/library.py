"""Descriptions of a generated library, NAME.h and NAME.c, for its templates and for its callers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from tinyforest.codegen.templating import create_macro_suffixes, escape_comment, get_environment
from tinyforest.common.arrays import NUMBER_TYPES, NumberType, TypeName
from tinyforest.distance.term import OUT_OF_RANGE_SCORE
from tinyforest.features.ranges import ValidRanges
from tinyforest.quantization.integer_model import IntegerModel

type BlobMemory = Literal["flash", "ram"]


@dataclass(frozen=True)
class InputDefinition:
    """The header's index macro for one input column."""

    macro: str
    comment: str  # the column name, escaped
    valid_range: str


def _describe_ranges(ranges: ValidRanges) -> list[str]:
    lows, highs = (map(str, ranges.number_type.cast(bounds)) for bounds in (ranges.low, ranges.high))
    return [
        "any number" if ranges.is_unbounded else f"always {low}" if low == high else f"{low} to {high}"
        for low, high in zip(lows, highs, strict=True)
    ]


@dataclass(frozen=True)
class LibraryContext:
    """The variables that every template of a library receives."""

    integer_model: IntegerModel
    name: str
    model_hash: str
    is_loadable: bool = False  # the scoring functions take a name_model_t

    @property
    def macro_prefix(self) -> str:
        return self.name.upper()

    @property
    def out_of_range_score(self) -> int:
        return OUT_OF_RANGE_SCORE

    @property
    def description(self) -> str:
        """What the detector consists of, such as "12 prototypes and 1 isolation tree"."""
        term, forest = self.integer_model.distance, self.integer_model.forest
        counts = {
            "prototype": len(term.prototypes) if term else 0,
            "isolation tree": forest.tree_count if forest.split_count or not term else 0,
        }
        parts = [f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count]
        return " and ".join(parts) or "range checks"

    @cached_property
    def inputs(self) -> list[InputDefinition]:
        ranges = self.integer_model.schema.input_ranges
        descriptions = _describe_ranges(ranges)
        if self.integer_model.distance and self.integer_model.schema.pipeline.is_identity:
            pairs = zip(_describe_ranges(self.integer_model.alarm_limits), descriptions, strict=True)
            descriptions = [f"{training}; valid: {valid}" for training, valid in pairs]
        columns = zip(create_macro_suffixes(ranges.names), ranges.names, descriptions, strict=True)
        return [
            InputDefinition(f"{self.macro_prefix}_IN_{suffix}", escape_comment(name), description)
            for suffix, name, description in columns
        ]

    def render(self, template: str, **variables: object) -> str:
        """Render `template`, a path under templates/, with this context and the additional `variables`."""
        return get_environment().get_template(template).render(self._variables | variables)

    def render_section(self, stem: str, **variables: object) -> LibrarySection:
        """Render the templates `stem`.h.j2 and `stem`.c.j2 as one section."""
        header, source = (self.render(f"{stem}.{part}.j2", **variables) for part in "hc")
        return LibrarySection(header, source)

    @property
    def _variables(self) -> dict[str, object]:
        return {
            "library": self,
            "integer_model": self.integer_model,
            "name": self.name,
            "NAME": self.macro_prefix,
            "is_loadable": self.is_loadable,
            "api": f"{self.name}_model" if self.is_loadable else self.name,
            "model_parameter": f"const {self.name}_model_t *model, " * self.is_loadable,
            "model_argument": "model, " * self.is_loadable,
            "has_pipeline": not self.integer_model.schema.pipeline.is_identity,
        }


@dataclass(frozen=True)
class LibrarySection:
    """Text for NAME.h and NAME.c, and the float helpers of c/library.c.j2 that `source` calls."""

    header: str
    source: str
    helpers: frozenset[str] = frozenset()


type SectionRenderer = Callable[[LibraryContext], LibrarySection | None]


@dataclass(frozen=True)
class LibraryInterface:
    """The calling convention of NAME.h: all that is required to build, link and run it without a model."""

    name: str
    type_name: TypeName
    input_count: int
    is_stateful: bool = False
    blob_memory: BlobMemory | None = None  # where a test driver holds a blob to score with
    can_learn: bool = False

    @classmethod
    def from_model(cls, integer_model: IntegerModel, name: str) -> Self:
        """Describe the library generated from `integer_model` with the symbol prefix `name`."""
        ranges = integer_model.schema.input_ranges
        return cls(
            name,
            ranges.type_name,
            len(ranges.names),
            integer_model.schema.is_stateful,
            can_learn=bool(integer_model.learning),
        )

    @property
    def number_type(self) -> NumberType:
        return NUMBER_TYPES[self.type_name]

    @property
    def row_bytes(self) -> int:
        return self.input_count * self.number_type.dtype.itemsize

    @property
    def entry_points(self) -> tuple[str, ...]:
        """The functions that count toward the flash budget, without the symbol prefix."""
        if self.blob_memory:
            return ("init", "model_push") if self.is_stateful else ("model_score", "model_is_anomaly")
        return ("init", "push") if self.is_stateful else ("score", "is_anomaly")
