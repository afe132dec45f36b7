"""What a firmware that was exported with --loadable can load."""

from typing import Literal

from tinyforest.common.records import Record, require

MAX_BLOB_BYTES = 32_704  # below the 32 KB that avr-gcc allows an array


class Capacity(Record, frozen=True, eq=True, kw_only=True):
    """The parts of the kernel that the firmware holds, and the field widths that they read."""

    features: tuple[int, ...]  # the sorted indices of those that its pipeline computes
    max_blob_bytes: int = MAX_BLOB_BYTES
    has_term: bool  # otherwise it scores a pure forest
    has_prototypes: bool = False
    has_bounds: bool = False  # valid ranges that are narrower than the codes' scale
    rejects_extremes: bool = False
    center_bytes: Literal[3, 4] = 3
    exponent_bytes: Literal[1, 2] = 1
    tree_operand: Literal["none", "codes", "features"] = "none"
    length_bytes: Literal[1, 2] = 1  # of a tree's or a subtree's length

    def __post_init__(self) -> None:
        require(self.features and min(self.features) >= 0, "a capacity needs feature indices from 0 up")
        require(0 < self.max_blob_bytes <= MAX_BLOB_BYTES, f"a blob holds at most {MAX_BLOB_BYTES} bytes")

    @property
    def has_trees(self) -> bool:
        return self.tree_operand != "none"

    @property
    def format_flags(self) -> int:
        """The header field that tells a blob's kernel from another. docs/format.md lists its bits."""
        flags = (
            self.has_term,
            self.has_prototypes,
            self.has_bounds,
            self.rejects_extremes,
            self.center_bytes == 4,
            self.exponent_bytes == 2,
            self.has_trees,
            self.tree_operand == "features",
            self.length_bytes == 2,
        )
        return sum(flag << bit for bit, flag in enumerate(flags))
