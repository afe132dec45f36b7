"""Counts the code fragments of a distance term. benchmarks/distance_models.py has their reference models."""

from tinyforest.codegen.cost import Usage
from tinyforest.codegen.layouts.coding_table import CodingTable
from tinyforest.codegen.layouts.distance import DistanceLayout

SMALL_FRAME_BYTES = 56  # of buffers: one AVR instruction adds up to 63 to a pointer


def count_distance_term(usage: Usage, layout: DistanceLayout) -> None:
    """Add to `usage` the code of `layout`, except that of its tree layout."""
    term, table = layout.term, layout.coding_table
    _count_encoding(usage, table)
    usage.add_fragment("distance", runs=1)
    if layout.skips_small_codes:
        usage.add_fragment("encode.small_codes", 1, runs=table.feature_count)
    usage.add_fragment("distance.codes", runs=layout.stores_codes * table.feature_count)
    usage.add_fragment("distance.large_frame", layout.buffer_bytes > SMALL_FRAME_BYTES)
    if term.dimension_count:
        term_count = int(layout.is_term_stored.sum())
        usage.add_fragment("whiten.term", runs=term_count)
        usage.add_fragment("whiten.dimension", runs=term.dimension_count)
        usage.add_fragment("search.coordinate", runs=term.prototypes.size)
        usage.add_fragment("search.prototype", runs=len(term.prototypes))
        usage.add_fragment("distance.trees.search" if layout.has_trees else "search", 1, runs=1, frames=1)
        if layout.has_gains:
            usage.add_fragment("search.gain", 1, runs=1, frames=1)
        if layout.code_offset_bytes > 1:
            usage.add_fragment("whiten.wide_offset", 1, runs=term_count)
        if not layout.has_assembly_search:
            usage.add_fragment("search.portable", 1, runs=term_count + term.prototypes.size, frames=1)
    if layout.has_trees:
        usage.add_fragment("distance.trees", 1, runs=1, frames=1)
        if layout.can_exit_search:
            usage.add_fragment("distance.trees.large_frame", layout.buffer_bytes > SMALL_FRAME_BYTES)
            usage.add_fragment("distance.trees.exit", 1, runs=1, frames=1)
        usage.add_fragment("distance.trees.wide_product", layout.has_wide_product, layout.has_wide_product)
    if layout.stores_codes and not table.has_assembly:
        usage.add_fragment("encode.portable_codes", 1, runs=table.feature_count)
    if layout.is_far:
        usage.add_fragment("distance.far", 1, runs=sum(layout.array_sizes), frames=1)
    usage.add_fragment("distance.spills", 1, frames=1)


def _count_encoding(usage: Usage, table: CodingTable) -> None:
    type_name, runs = table.ranges.type_name, table.feature_count
    # Without assembly, no center is slower or takes more code than one of 4 bytes.
    usage.add_fragment(
        f"encode.{type_name}.{table.center_bytes if table.has_assembly else 4}", 1, runs, frames=1
    )
    if table.has_multipliers:
        usage.add_fragment("encode.multiplier", 1, runs)
        usage.add_fragment("encode.multiplier.left_shift", table.has_left_shift, table.has_left_shift * runs)
        usage.add_fragment("encode.shift.16", runs=int(table.coding.exponents.clip(0).sum()))
    elif not table.is_float:
        usage.add_fragment(
            f"encode.shift.{table.magnitude_bits if table.has_assembly else 'portable'}",
            runs=int(abs(table.exponents).sum()),
        )
        usage.add_fragment("encode.right_shift", table.has_right_shift)
    if table.rejects_extremes:
        usage.add_fragment(f"encode.extremes.{type_name}", 1, runs)
    if table.exponent_bytes > 1:
        usage.add_fragment("encode.wide_exponent", 1, runs)
    if table.has_bounds:
        usage.add_fragment(f"bounds.{type_name}", 1, len(table.bounded_columns))
