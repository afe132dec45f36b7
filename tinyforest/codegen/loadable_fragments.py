"""Counts what a loadable layout adds to the fragments of the stages that it shares with the others."""

from tinyforest.codegen.cost import Usage
from tinyforest.codegen.distance_fragments import SMALL_FRAME_BYTES
from tinyforest.codegen.layouts.loadable import LoadableLayout

MODEL_HANDLE_BYTES = 4  # sizeof(name_model_t)


def count_loader(usage: Usage, layout: LoadableLayout) -> None:
    """Add to `usage` name_model_init() and _load(), and the cost of reading `layout` from its blob."""
    capacity, table, trees = layout.capacity, layout.bounds_table, layout.trees
    usage.state_bytes += MODEL_HANDLE_BYTES
    tree_reads = trees.max_comparison_count * (layout.tree_layout.split_bytes + capacity.length_bytes)
    tree_reads += trees.tree_count * (1 + capacity.length_bytes)
    tree_bytes = capacity.has_trees * layout.tree_layout.stream_bytes
    usage.add_fragment(
        "loadable.read", runs=layout.table_bytes - layout.header_bytes - tree_bytes + tree_reads
    )
    if capacity.has_term:
        usage.add_fragment("loadable.term", 1, runs=1, frames=1)
    else:
        usage.add_fragment(f"bounds.{table.ranges.type_name}", 1, len(capacity.features))
        usage.add_fragment("loadable.forest_comparison", runs=trees.max_comparison_count)
        usage.add_fragment("loadable.forest_feature", runs=len(capacity.features))
        usage.add_fragment("loadable.forest", 1, runs=1, frames=1)
    is_present = {
        "search": capacity.has_prototypes,
        "bounds": capacity.has_term and capacity.has_bounds,
        "trees": capacity.has_term and capacity.has_trees,
        "large_frame": layout.buffer_bytes > SMALL_FRAME_BYTES,
    }
    for name, count in is_present.items():
        usage.add_fragment(f"loadable.{name}", count, runs=count, frames=count)
    if layout.distance_layout and not layout.distance_layout.coding_table.has_assembly:
        usage.add_fragment("loadable.portable", 1, runs=len(capacity.features), frames=1)
    if capacity.has_term and not table.is_float:
        usage.add_fragment("loadable.shift_test", runs=len(capacity.features))
