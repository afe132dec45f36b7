"""Counts the code fragments in a model's C: the copies in flash, and the runs in the slowest call.

Every name here needs a line in benchmarks/reference_models.py, which says what it is measured on.
"""

from collections import Counter
from string import digits

import numpy as np

from tinyforest.codegen.activity import ActivityLayout
from tinyforest.codegen.cost import Usage
from tinyforest.codegen.distance_fragments import count_distance_term
from tinyforest.codegen.layouts import create_layout
from tinyforest.codegen.layouts.axis import AxisStreamLayout, BranchLayout
from tinyforest.codegen.layouts.base import Layout
from tinyforest.codegen.layouts.code_trees import CodeStreamLayout
from tinyforest.codegen.layouts.distance import DistanceLayout
from tinyforest.codegen.layouts.hyperplane import DecayLayout, HyperplaneLayout, NearestNeighborLayout
from tinyforest.codegen.layouts.loadable import LoadableLayout
from tinyforest.codegen.layouts.range_table import RangeTable, UnrolledRangeTable
from tinyforest.codegen.layouts.stream import StreamLayout
from tinyforest.codegen.loadable_fragments import count_loader
from tinyforest.codegen.pipeline import PipelineLayout
from tinyforest.codegen.profile import count_profile
from tinyforest.codegen.smoothing import SmoothingLayout
from tinyforest.codegen.spectrum_fragments import count_conditioning
from tinyforest.common.arrays import NUMBER_TYPES, Bools, Ints
from tinyforest.features.formula import COLUMN, Step
from tinyforest.features.operations import OPERATIONS
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.windowing import Windowing
from tinyforest.quantization.integer_model import IntegerModel

MAX_SHIFT = 31
AVR_DISPLACEMENT = 64  # bytes from a pointer that one AVR instruction can address
COMPRESSED_DISPLACEMENT = 128  # the same for a 16-bit Thumb or RISC-V load
SMALL_FRAME_BYTES = 48  # of buffers, which leaves room for spills within AVR_DISPLACEMENT
JUMPS_PER_SPLIT = 0.3  # in a typical tree
FREE_REGISTER_COUNT = 4  # for readings, on a Cortex-M0
SHORT_JUMP_SPLITS = 6  # about those that an AVR's conditional branch can skip
SHORT_FUNCTION_SPLITS = 100  # about those that a Cortex-M0 can skip with one jump
LITERAL_POOL_SPLITS = 64  # about those in reach of one literal pool
TRACKED_COLUMN_COUNT = 62  # bits of an int64 mask


def count_fragments(integer_model: IntegerModel, optimize: str) -> Usage:
    """Everything that the entry points of `integer_model` link, in the layout named by `optimize`."""
    return count_layout(create_layout(integer_model, optimize))


def count_layout(layout: Layout) -> Usage:
    """The same as `count_fragments`, for a `layout` that the caller already has."""
    schema = layout.integer_model.schema
    input_bytes = len(schema.input_ranges.names) * schema.input_ranges.number_type.dtype.itemsize
    usage = Usage(layout.table_bytes, input_bytes, layout.buffer_bytes)
    if isinstance(layout, LoadableLayout):
        count_loader(usage, layout)
        layout = layout.distance_layout or layout.tree_layout
    if isinstance(layout, DistanceLayout):
        count_distance_term(usage, layout)
        if layout.has_trees:
            _count_trees(usage, layout.tree_layout)
    else:
        _count_range_check(usage, layout.range_table)
        _count_trees(usage, layout)
    count_pipeline(usage, schema.pipeline, layout.integer_model.computed_features)
    if isinstance(layout, DistanceLayout) and layout.integer_model.learning:
        count_profile(usage, layout)
    return usage


def _count_trees(usage: Usage, layout: Layout) -> None:
    if layout.sum_bits > 16:
        usage.add_fragment("wide_sum", 1, runs=layout.trees.tree_count)
    if isinstance(layout, StreamLayout):
        _count_stream(usage, layout)
    match layout:
        case CodeStreamLayout():
            _count_comparisons(usage, layout, 1, layout.trees.max_comparison_count)
            if not layout.assembly_template:
                usage.add_fragment("compare.code.portable", 1, layout.trees.max_comparison_count, frames=1)
        case AxisStreamLayout():
            _count_axis_stream(usage, layout)
        case HyperplaneLayout():
            _count_hyperplanes(usage, layout)
        case BranchLayout():
            _count_branches(usage, layout)


def count_increments(layout: Layout) -> tuple[Usage, Usage, Usage]:
    """About what one more split, one more tree and one more used feature add to `layout`."""
    if isinstance(layout, DistanceLayout | LoadableLayout):
        return count_increments(layout.tree_layout)
    split, tree, feature, trees = Usage(), Usage(), Usage(), layout.trees
    if isinstance(layout, StreamLayout):
        split.table_bytes, tree.table_bytes = 1 + JUMPS_PER_SPLIT * layout.jump_bytes, 1 + layout.length_bytes
        tree.add_fragment("stream.tree", runs=1)
    match layout:
        case CodeStreamLayout():  # a split's last byte holds its leaves or its jump
            split.table_bytes, tree.table_bytes = layout.split_bytes + 1, layout.length_bytes
            _count_comparisons(split, layout, 0, runs=1)
        case AxisStreamLayout(encoding=encoding):
            split.table_bytes += encoding.split_bytes
            _count_comparisons(split, layout, 0, runs=1)
            if encoding.scales:
                feature.table_bytes, feature.buffer_bytes = encoding.scales.entry_bytes, encoding.bits / 8
                _count_scaling(feature, layout, 0, share=1 / encoding.code_count)
        case HyperplaneLayout():
            split.table_bytes += layout.split_bytes
            feature.table_bytes, feature.buffer_bytes = layout.quantizer_bytes, layout.code_bytes
            _count_dot_products(split, layout, 0, runs=1)
            _count_quantizer(feature, layout, 0, runs=1)
        case BranchLayout():
            tree.add_fragment("branches.tree", 1, runs=1)
            split.add_fragment(f"split.{_get_comparison_type(layout)}", not trees.split_count)
            for name, counts in _count_split_code(layout).items():
                mean = counts[trees.split_nodes].sum() / max(trees.split_count, 1)
                split.add_fragment(name, mean, runs=mean * _is_timed(name))
    if isinstance(layout, NearestNeighborLayout):
        split.table_bytes += layout.count_bytes
        tree.table_bytes += (
            layout.count_bytes + layout.leaf_point_counts.sum() * layout.pool_index_bytes / trees.tree_count
        )
        _count_nearest_search(tree, layout, 0, share=1 / trees.tree_count)
    return split, tree, feature


def _count_range_check(usage: Usage, table: RangeTable) -> None:
    type_name, form, runs = table.ranges.type_name, table.form, len(table.ranges.names)
    if form == "none":
        return
    if isinstance(table, UnrolledRangeTable):
        for name, count in Counter(test.form for test in table.tests).items():
            usage.add_fragment(f"range_test.{type_name}.{name}", count, runs=count)
        usage.add_fragment("range_test.call", 1, runs=1)
        far_count = max(runs - AVR_DISPLACEMENT // table.ranges.number_type.dtype.itemsize, 0)
        usage.add_fragment("range_test.far", far_count, runs=far_count)
        return
    if form == "mixed":  # exact bounds take up to three times the cycles of coarse ones
        runs += 2 * int(table.needs_exact_bounds.sum())
    if form == "codes":
        usage.add_fragment("range_check.wide_column", len(table.wide_columns), runs=len(table.wide_columns))
    if table.fills_codes:
        usage.add_fragment(f"range_check.{type_name}.{'wide' if form == 'narrow' else form}.fill", 1, runs)
    else:
        usage.add_fragment(f"range_check.{type_name}.{form}", 1, runs)
    usage.add_fragment("range_check.unrolled", len(table.ranges.names) == 2)
    usage.add_fragment("range_check.loop", len(table.ranges.names) > 1)


def _count_stream(usage: Usage, layout: StreamLayout) -> None:
    comparison_count, tree_count = layout.trees.max_comparison_count, layout.trees.tree_count
    if not layout.integer_model.distance:  # otherwise the interpreter is part of "distance.trees"
        usage.add_fragment("stream", 1, runs=1)
    if not isinstance(layout, CodeStreamLayout):
        usage.add_fragment("stream.spills", 1, frames=1)
    usage.add_fragment("stream.tree", runs=tree_count)
    usage.add_fragment("stream.length_byte", layout.length_bytes - 1, (layout.length_bytes - 1) * tree_count)
    usage.add_fragment("stream.jump_byte", layout.jump_bytes - 1, (layout.jump_bytes - 1) * comparison_count)
    if layout.is_far:
        usage.add_fragment("stream.far", 1, runs=comparison_count + tree_count)
    if layout.max_array_count > 1:
        usage.add_fragment("stream.array", layout.max_array_count)


def _count_axis_stream(usage: Usage, layout: AxisStreamLayout) -> None:
    _count_comparisons(usage, layout, 1, layout.trees.max_comparison_count)
    _count_scaling(usage, layout, 1, share=1)


def _count_comparisons(usage: Usage, layout: AxisStreamLayout, copies: int, runs: int) -> None:
    encoding = layout.encoding
    reads_codes = encoding.scales or layout.range_table.fills_codes
    type_name = "int16" if reads_codes else layout.integer_model.ranges.type_name
    operand = f"{type_name}.{max(encoding.bits, 8 if type_name == 'int16' else 16)}"
    usage.add_fragment(f"compare.{'code' if isinstance(layout, CodeStreamLayout) else operand}", copies, runs)
    far_bytes = layout.is_far * max(encoding.split_bytes - 3, 0)  # stream.far covers three
    usage.add_fragment("stream.far_byte", copies * far_bytes, runs * far_bytes)
    if encoding.scales:
        usage.add_fragment("compare.codes", runs=runs)
    if encoding.header_bytes > 1:
        usage.add_fragment("compare.wide_header", copies, runs)


def _count_scaling(usage: Usage, layout: AxisStreamLayout, copies: int, share: float) -> None:
    if scales := layout.encoding.scales:
        usage.add_fragment(
            f"scale.{layout.integer_model.ranges.type_name}.{layout.encoding.bits}",
            copies,
            share * len(scales.shifts),
        )
        usage.add_fragment("shift_bit", runs=share * scales.shifts.sum())
        usage.add_fragment("scale.far", copies * layout.is_far)


def _count_hyperplanes(usage: Usage, layout: HyperplaneLayout) -> None:
    code_count = len(layout.coded_features)
    _count_dot_products(usage, layout, 1, layout.trees.max_comparison_count)
    if code_count:
        _count_quantizer(usage, layout, 1, code_count)
    usage.add_fragment("hyperplane.long_offset", layout.offset_bytes == 2)
    usage.add_fragment("hyperplane.loop", layout.term_count > 1 or layout.is_wide)
    usage.add_fragment("quantize.loop", code_count > 1 or layout.is_wide)
    usage.add_fragment("quantize.unrolled", code_count == 2)
    usage.add_fragment("hyperplane.large_frame", layout.buffer_bytes > SMALL_FRAME_BYTES)
    usage.add_fragment("hyperplane.spills", 1, frames=1)
    if isinstance(layout, DecayLayout):  # with a distance term there is no decay, so this is a loose bound
        usage.add_fragment("decay", 1, runs=1)
        usage.add_fragment("decay.code", runs=code_count)
        usage.add_fragment("decay.term", runs=layout.trees.max_comparison_count * layout.term_count)
        usage.add_fragment("decay.unrolled", code_count in (2, 3))
        usage.add_fragment("decay.spills", 1, frames=1)
    if isinstance(layout, NearestNeighborLayout):
        _count_nearest_search(usage, layout, 1, share=1)
        usage.add_fragment("nearest.loop", code_count > 1)
        usage.add_fragment("nearest.spills", 1, frames=1)


def _count_dot_products(usage: Usage, layout: HyperplaneLayout, copies: int, runs: int) -> None:
    width = "wide" if layout.is_wide else "narrow"
    usage.add_fragment(f"hyperplane.{width}", copies)
    usage.add_fragment(f"hyperplane.{width}.split", runs=runs)
    usage.add_fragment(f"hyperplane.{width}.term", runs=runs * layout.term_count)
    usage.add_fragment(
        "hyperplane.index_byte", copies * layout.index_bytes, runs * layout.term_count * layout.index_bytes
    )
    if layout.is_far:
        usage.add_fragment(f"hyperplane.{width}.far", copies, runs * layout.split_bytes)


def _count_quantizer(usage: Usage, layout: HyperplaneLayout, copies: int, runs: int) -> None:
    type_name = layout.integer_model.ranges.type_name
    exponents = np.abs(layout.integer_model.quantizer.exponent[layout.coded_features]).clip(max=MAX_SHIFT)
    has_unbounded_shift = layout.needs_saturation or type_name == "float"
    form = "left_shift" if layout.is_left_shift_only else "float" if type_name == "float" else "integer"
    usage.add_fragment(f"quantize.{form}", copies, runs)
    usage.add_fragment(
        "shift_bit", runs=runs * (MAX_SHIFT if has_unbounded_shift else int(exponents.max(initial=0)))
    )
    if layout.needs_saturation:
        usage.add_fragment("quantize.saturate", copies, runs)
    if layout.has_variable_shift:
        usage.add_fragment("quantize.variable_shift", copies, runs)
    if layout.column_bytes:
        usage.add_fragment("quantize.column_table", copies, runs)


def _count_nearest_search(usage: Usage, layout: NearestNeighborLayout, copies: int, share: float) -> None:
    point_runs = share * layout.trees.get_worst_case_sum(layout.leaf_point_counts)
    coordinate_runs = point_runs * len(layout.coded_features)
    usage.add_fragment("nearest", copies, runs=share * layout.trees.tree_count)
    usage.add_fragment("nearest.point", runs=point_runs)
    usage.add_fragment("nearest.coordinate", runs=coordinate_runs)
    if layout.is_far:
        usage.add_fragment("nearest.far", copies, runs=coordinate_runs + point_runs)


def _count_branches(usage: Usage, layout: BranchLayout) -> None:
    trees, function_count = layout.trees, len(layout.function_roots)
    register_loads = function_count * len(layout.register_columns)
    if not layout.integer_model.distance:
        usage.add_fragment("branches", 1, runs=1)
    usage.add_fragment("branches.tree", trees.tree_count, runs=trees.tree_count)
    usage.add_fragment("branches.register", register_loads, runs=register_loads)
    for name, counts in _count_split_code(layout).items():
        runs = trees.get_worst_case_sum(counts * trees.is_split) if _is_timed(name) else 0
        usage.add_fragment(name, int(counts[trees.split_nodes].sum()), runs)
    usage.add_fragment("branches.long_function", max(trees.split_count - SHORT_FUNCTION_SPLITS, 0))
    # Counted for any threshold. Between tests of registers, jump threading can copy a tree to skip an exit.
    exit_count = int(layout.is_exit_candidate.sum()) * layout.integer_model.schema.pipeline.is_identity
    usage.add_fragment("branches.exit", exit_count, runs=exit_count)
    usage.add_fragment("branches.threaded", exit_count and not layout.reads_input_array)
    usage.add_fragment("branches.spills", 1, frames=1)


def _is_timed(name: str) -> bool:
    return not name.startswith(("leaf", "constant.pooled"))


def _get_comparison_type(layout: BranchLayout) -> str:
    return f"{layout.number_type.name}.{layout.comparison_bits}"


def _count_split_code(layout: BranchLayout) -> dict[str, Ints]:
    """For each fragment of an `if`, its copies at each node: (node_count,)."""
    trees, bits, magnitudes = layout.trees, layout.comparison_bits, np.abs(layout.node_constants)
    loads = _find_loads(layout)
    offsets = layout.node_columns * layout.number_type.dtype.itemsize
    is_in_register = np.isin(layout.node_columns, layout.register_columns)
    is_spilled = is_in_register & (len(layout.register_columns) > FREE_REGISTER_COUNT)
    is_float = layout.integer_model.ranges.type_name == "float"
    needs_literal = (layout.node_constants < 0) | (magnitudes > 0xFF)
    skipped_splits = layout.subtree_split_counts[np.where(layout.is_right_first, trees.right, trees.left)]
    is_byte = layout.compares_byte
    counts: dict[str, Bools | Ints] = {
        f"split.{_get_comparison_type(layout)}": trees.is_split & ~is_byte,
        "split.int16.8": trees.is_split & is_byte,
        f"load.{bits}": loads & ~is_byte,
        "load.8": loads & is_byte,
        f"load.{bits}.far": loads & (offsets >= AVR_DISPLACEMENT),
        "load.very_far": loads & (offsets >= COMPRESSED_DISPLACEMENT),
        "load.16.spilled": is_spilled,
        "load.16.float": is_in_register & is_float,
        "load.16.float.spilled": is_spilled & is_float,
        "load.single_tree": loads & (trees.tree_count == 1),  # an AVR then has no pointer register for x
        f"constant.{bits}.16": needs_literal & (magnitudes <= 0xFFFF) & ~is_byte,
        "constant.32.32": magnitudes > 0xFFFF,
        "jump": skipped_splits > SHORT_JUMP_SPLITS,
    }
    # The compiler shares equal constants within a literal pool, and equal leaves within a tree.
    nodes, tree_indices = trees.split_nodes, layout.integer_model.forest.topology.tree_index
    pools = np.bincount(tree_indices[nodes]).cumsum()[tree_indices[nodes]] // LITERAL_POOL_SPLITS
    counts["constant.pooled"] = _count_distinct(
        layout, nodes, (pools << 33) + layout.node_constants[nodes]
    ) * (magnitudes > 0xFFFF)
    parents, children = np.tile(nodes, 2), np.concatenate([trees.left[nodes], trees.right[nodes]])
    values = trees.leaf_values[children] * ~trees.is_split[children]
    keys = (tree_indices[parents] << 8) + values
    counts["leaf"] = _count_distinct(layout, parents[values > 0], keys[values > 0])
    counts["leaf.wide"] = counts["leaf"] * (layout.sum_bits > 16)
    return {name: np.asarray(count, np.int64) for name, count in counts.items()}


def _count_distinct(layout: BranchLayout, nodes: Ints, keys: Ints) -> Ints:
    """For each node, how many of `keys` first occur there. `nodes` has one entry for each key."""
    return np.bincount(nodes[np.unique(keys, return_index=True)[1]], minlength=len(layout.node_columns))


def _find_loads(layout: BranchLayout) -> Bools:
    """The splits whose reading is neither in a register nor loaded by an ancestor."""
    trees, columns = layout.trees, layout.node_columns
    masks = (columns < TRACKED_COLUMN_COUNT) << columns.clip(max=TRACKED_COLUMN_COUNT)
    loaded = np.zeros(len(columns), np.int64)
    for nodes in trees.levels:
        loaded[trees.left[nodes]] = loaded[trees.right[nodes]] = loaded[nodes] | masks[nodes]
    return ~np.isin(columns, layout.register_columns) & (loaded & masks == 0)


def count_pipeline(usage: Usage, pipeline: FeaturePipeline, feature_indices: Ints) -> None:
    """Add to `usage` the C that computes the features at `feature_indices`. The identity has none."""
    if pipeline.is_identity:
        return
    layout = PipelineLayout(pipeline, feature_indices)
    feature_bytes = len(feature_indices) * NUMBER_TYPES[pipeline.feature_type_name].dtype.itemsize
    operand_bytes = 4 * layout.stack_depth
    usage.table_bytes += layout.table_bytes
    usage.state_bytes += layout.state_bytes
    if not layout.is_unrolled:
        _count_range_check(usage, layout.range_table)
    if pipeline.settings.steady:
        usage.add_fragment("debounce", 1, runs=1)
    if layout.windowing:
        usage.buffer_bytes += max(
            feature_bytes + layout.accumulator_bytes * (layout.storage == "ring"), operand_bytes
        )
        if layout.accumulators:
            _count_windows(usage, layout, layout.windowing)
        count_conditioning(usage, layout)
    elif layout.smoothing_layout:
        usage.buffer_bytes += operand_bytes
        _count_smoothing(usage, layout, layout.smoothing_layout)
    else:
        usage.buffer_bytes += feature_bytes + operand_bytes
        usage.add_fragment("rows", 1, runs=1, frames=1)
        usage.add_fragment("rows.feature", runs=len(feature_indices))
    if layout.all_expressions:
        _count_expressions(usage, layout)
    if layout.activity_layout:
        _count_activity(usage, layout, layout.activity_layout)
    # These are measured as part of the code that always calls them.
    included = {layout.input_converter, "center"} | (set() if pipeline.quantizer else {"fixed_to_float"})
    for helper in layout.helpers:
        usage.add_fragment(f"helper.{helper}", helper not in included)


def _count_windows(usage: Usage, layout: PipelineLayout, windowing: Windowing) -> None:
    """The slowest call is the push that completes a window."""
    pipeline, length = layout.pipeline, windowing.length
    signal_count, type_name = len(pipeline.signal_names), pipeline.input_ranges.type_name
    update_count = layout.active_signal_count * (length if layout.storage == "ring" else layout.window_count)
    usage.add_fragment("windows", 1, runs=1)
    usage.add_fragment(f"windows.{layout.storage}", 1, runs=update_count)
    usage.add_fragment(f"windows.{type_name}", 1, runs=signal_count)
    shifts = np.abs(windowing.exponents).clip(MAX_SHIFT * (type_name == "float"), MAX_SHIFT)
    usage.add_fragment("shift_bit", runs=int(shifts.sum()))
    usage.add_fragment("windows.loop", signal_count > 1)
    if layout.storage == "overlapping":
        usage.add_fragment("windows.stride", 1, runs=update_count)
    usage.add_fragment("windows.unused_signal", layout.active_signal_count < signal_count)
    usage.add_fragment("windows.long_hop", layout.position_type == "int32_t")
    usage.add_fragment("windows.large_state", layout.state_bytes > AVR_DISPLACEMENT)
    usage.add_fragment("windows.far_byte", max(layout.accumulator_bytes - AVR_DISPLACEMENT + 2, 0))
    for name, count in Counter(each.name.rstrip(digits) for each in layout.accumulators).items():
        usage.add_fragment(f"accumulator.{name}", count, runs=count * update_count)
    for statistic, count in zip(layout.statistics, layout.statistic_mask.sum(axis=0), strict=True):
        usage.add_fragment("statistic", 1, runs=layout.active_signal_count)
        if statistic.name.startswith("band"):
            usage.add_fragment("statistic.band", 1, runs=count)
        if "rms" in statistic.helpers and length & (length - 1):  # the mean is then not a shift
            usage.add_fragment("division", runs=count)
        for helper in statistic.helpers:
            usage.add_fragment(f"helper.{helper}", runs=count)
    if "crest" in layout.helpers or ("rms" in layout.helpers and length & (length - 1)):
        usage.add_fragment("division", 1)
    usage.add_fragment("windows.spills", 1, frames=1)


def _count_smoothing(usage: Usage, layout: PipelineLayout, smoothing: SmoothingLayout) -> None:
    """The averaging loop is always counted, so that the cost of each average is the same."""
    type_name, signal_count = layout.pipeline.input_ranges.type_name, smoothing.signal_count
    usage.add_fragment("smoothing", 1, runs=1)
    usage.add_fragment(f"smoothing.{type_name}", 1, runs=signal_count)
    usage.add_fragment("smoothing.average", runs=smoothing.average_count)
    usage.add_fragment("smoothing.large_state", layout.state_bytes > AVR_DISPLACEMENT)
    shifts = np.abs(layout.value_shifts).clip(MAX_SHIFT * (type_name == "float"), MAX_SHIFT)
    usage.add_fragment("shift_bit", runs=int(shifts.sum()))
    usage.add_fragment("smoothing.spills", 1, frames=1)


def _count_activity(usage: Usage, layout: PipelineLayout, activity: ActivityLayout) -> None:
    entries = [entry for clause in activity.row_clauses + activity.window_clauses for entry in clause]
    test_count = sum(1 + (entry.operator in ("==", "!=")) for entry in entries if not entry.is_expression)
    expression_count = len(activity.activity.expressions)
    type_name = layout.pipeline.input_ranges.type_name if activity.row_clauses else "int16"
    usage.add_fragment("activity", 1, runs=1, frames=1)
    usage.add_fragment(f"activity.comparison.{type_name}", test_count, runs=test_count)
    usage.add_fragment("activity.expression", expression_count, runs=expression_count)
    if activity.row_clauses:
        _count_range_check(usage, activity.range_table)
        usage.add_fragment("activity.windows", bool(layout.windowing), runs=bool(layout.windowing))


def _count_expressions(usage: Usage, layout: PipelineLayout) -> None:
    steps = [step for expression in layout.all_expressions for step in expression.steps]
    expression_count, is_float = (
        len(layout.all_expressions),
        layout.pipeline.input_ranges.type_name == "float",
    )
    if layout.pipeline.quantizer:
        usage.add_fragment("expressions.windows", 1, runs=expression_count)
        usage.add_fragment("shift_bit", runs=MAX_SHIFT * expression_count)
    else:
        conversion_count = len(layout.feature_indices) if layout.converts_readings else expression_count
        usage.add_fragment("expressions.rows", 1, runs=expression_count)
        usage.add_fragment("expressions.conversion", runs=conversion_count)
    usage.add_fragment(
        "expressions.float", is_float, is_float * sum(step.operation == COLUMN for step in steps)
    )
    usage.add_fragment("expressions.step", runs=len(steps) + expression_count)
    usage.add_fragment("expressions.operation", len(layout.operations))
    for step in steps:
        if step.operation in (COLUMN, "coarsen"):
            is_data_dependent = is_float and step.operation == COLUMN
            usage.add_fragment(
                "shift_bit", runs=MAX_SHIFT if is_data_dependent else min(abs(step.shift), MAX_SHIFT)
            )
        elif step.operation in OPERATIONS and (helpers := OPERATIONS[step.operation].helpers):
            usage.add_fragment(f"helper.{helpers[-1]}", runs=_count_helper_runs(step))
    usage.add_fragment("expressions.spills", 1, frames=1)


def _count_helper_runs(step: Step) -> float:
    """Loops are measured in units of 16 rounds for a square root and 32 for a division."""
    return 1 + step.shift / 32 if step.operation in ("sqrt", "divide") else 1
