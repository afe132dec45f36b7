"""Exports a model as an ONNX graph that computes the same integers as the C. Requires the `onnx` extra."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tinyforest.common.arrays import NumberType
from tinyforest.common.errors import TinyforestError, import_extra
from tinyforest.common.files import read_prefix, require_replaceable, write_atomically
from tinyforest.common.version import __version__
from tinyforest.distance.coding import MAX_CODE
from tinyforest.distance.term import (
    DISTANCE_FLOOR,
    GAIN_SHIFT,
    LOG_DISTANCE_GAIN,
    LOG_FRACTION_BITS,
    MAX_DISTANCE,
    MAX_VALID_SCORE,
    OUT_OF_RANGE_SCORE,
    OVERSHOOT_SHIFT,
    WHITENING_SHIFT,
    DistanceTerm,
)
from tinyforest.features.ranges import ValidRanges
from tinyforest.model.schema import Model
from tinyforest.quantization.alarm_limits import compute_valid_ranges
from tinyforest.quantization.axis import AxisIntegerModel
from tinyforest.quantization.hyperplane import CODE_BIAS, MAX_FIXED, HyperplaneIntegerModel
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel

onnx: Any = import_extra("onnx", "onnx", "writing ONNX")

OPSETS, IR_VERSION = {"": 17, "ai.onnx.ml": 5}, 10  # TreeEnsemble needs ONNX 1.16
PRODUCER_FIELD = b"\x12\ntinyforest"  # the protobuf field that follows the IR version
MAX_EXACT_FLOAT32_INTEGER = 2**24
BRANCH_LT = 1  # a node mode of TreeEnsemble


@dataclass
class GraphBuilder:
    """Collects ONNX nodes and initializers. Its methods take and return the names of tensors."""

    name_counter: Iterator[int] = field(default_factory=itertools.count)
    nodes: list[Any] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)

    def __call__(self, operator: str, *operands: str | ArrayLike, output: str = "", **attributes: Any) -> str:
        """Add a node. Each of `operands` is a tensor name or a constant."""
        output = output or f"{operator.lower()}_{next(self.name_counter)}"
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        self.nodes.append(onnx.helper.make_node(operator, inputs, [output], **attributes))
        return output

    def add_constant(self, values: ArrayLike) -> str:
        name = f"constant_{next(self.name_counter)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(values), name))
        return name

    def cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self("Cast", tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clip(self, tensor: str, low: ArrayLike, high: ArrayLike) -> str:
        """Clip a float64 `tensor` to [`low`, `high`]. NaN becomes `low`."""
        low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        return self("Where", self("GreaterOrEqual", tensor, low), self("Min", tensor, high), low)

    def sum_rows(self, tensor: str, axis: int = 1) -> str:
        return self("ReduceSum", tensor, [axis], keepdims=0)

    def build_graph(self, name: str, inputs: list[Any], outputs: list[Any]) -> Any:
        return onnx.helper.make_graph(self.nodes, name, inputs, outputs, self.constants)


def export_onnx(model: Model, path: Path) -> None:
    """Write `model`, which must have one category, to `path`. Only an earlier ONNX export is overwritten."""
    require_replaceable(
        path, "an ONNX file of tinyforest", lambda file: PRODUCER_FIELD in read_prefix(file, 32)
    )
    model.get_single_category().require_no_profile()
    write_atomically(path, serialize_onnx(model.get_single_category().integer_model))


def serialize_onnx(integer_model: IntegerModel) -> bytes:
    """Return an ONNX file with the input `readings` (rows, columns) and `score`, `raw`, `anomaly` (rows,)."""
    if not (sum_trees := TREE_SUM_BUILDERS.get(type(integer_model))):
        raise TinyforestError(
            f"a {integer_model.forest.kind} forest has no ONNX form: train a standard or extended one"
        )
    if not integer_model.schema.pipeline.is_identity:
        raise TinyforestError(
            "ONNX export does not support windows, expressions, --smooth, --active or --steady: "
            "export this detector as C"
        )
    graph, ranges = GraphBuilder(), compute_valid_ranges(integer_model)
    unrounded = graph.cast("readings", np.float64)
    is_float = ranges.type_name == "float"
    readings = unrounded if is_float else _round_readings(graph, unrounded, ranges.number_type)

    if integer_model.max_sum:
        sums = graph("Sub", sum_trees(graph, integer_model, readings), integer_model.min_total)
    else:
        sums = graph("Mul", graph.cast(graph("Gather", graph("IsNaN", readings), 0, axis=1), np.int64), 0)
    if term := integer_model.distance:
        scores = _score_distances(graph, term, readings, sums)
    else:
        scores = graph(
            "Gather",
            integer_model.score_table.interpolate(np.arange(integer_model.max_sum + 1)).astype(np.int32),
            sums,
        )
    is_valid = _check_ranges(graph, unrounded, readings, ranges)
    raw = graph("Where", is_valid, scores, np.int32(INVALID_SCORE), output="raw")
    graph("Div", graph.cast(raw, np.float32), np.float32(INVALID_SCORE), output="score")
    graph("Greater", raw, np.int32(integer_model.threshold), output="anomaly")

    inputs = [_declare_tensor("readings", _select_input_dtype(ranges), "rows", len(ranges.names))]
    output_dtypes = {"score": np.float32, "raw": np.int32, "anomaly": np.bool_}
    outputs = [_declare_tensor(name, dtype, "rows") for name, dtype in output_dtypes.items()]
    onnx_model = onnx.helper.make_model(
        graph.build_graph("detector", inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="tinyforest",
        producer_version=__version__,
    )
    metadata = {"columns": json.dumps(ranges.names), "threshold": str(integer_model.threshold)}
    onnx.helper.set_model_props(onnx_model, metadata)
    return onnx_model.SerializeToString(deterministic=True)


def _declare_tensor(name: str, dtype: DTypeLike, *shape: int | str) -> Any:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, element_type, shape)


def _select_input_dtype(ranges: ValidRanges) -> type:
    exceeds_float32 = max(-ranges.low.min(), ranges.high.max()) >= MAX_EXACT_FLOAT32_INTEGER
    return np.float64 if exceeds_float32 and ranges.type_name == "int32" else np.float32


def _round_readings(graph: GraphBuilder, unrounded: str, number_type: NumberType) -> str:
    """Saturate, and round halves away from zero, as name_set() does."""
    saturated = graph.clip(unrounded, number_type.min_value, number_type.max_value)
    truncated = graph.cast(saturated, np.int64)
    doubled_fraction = graph("Mul", graph("Sub", saturated, graph.cast(truncated, np.float64)), 2.0)
    return graph.cast(graph("Add", truncated, graph.cast(doubled_fraction, np.int64)), np.float64)


def _check_ranges(graph: GraphBuilder, unrounded: str, readings: str, ranges: ValidRanges) -> str:
    in_range = graph(
        "And", graph("GreaterOrEqual", readings, ranges.low), graph("LessOrEqual", readings, ranges.high)
    )
    is_valid = graph("And", in_range, graph("Less", graph("Abs", unrounded), np.inf))
    return graph.cast(graph("ReduceMin", graph.cast(is_valid, np.int32), axes=[1], keepdims=0), bool)


def _score_distances(graph: GraphBuilder, term: DistanceTerm, readings: str, sums: str) -> str:
    """`DistanceTerm.compute_scores` in float64, where every intermediate value is an exact integer."""
    coding = term.coding
    scaled = graph("Mul", readings, np.ldexp(1.0, coding.exponents))
    fixed = graph.cast(
        graph.cast(graph.clip(scaled, coding.centers - MAX_CODE, coding.centers + MAX_CODE), np.int64),
        np.float64,
    )
    codes = graph("Sub", fixed, coding.centers.astype(np.float64))
    in_range = graph.clip(codes, coding.low, coding.high)
    overshoot = graph.sum_rows(graph("Abs", graph("Sub", codes, in_range)))
    graded = graph("Add", graph("Div", overshoot, 2.0**OVERSHOOT_SHIFT), float(OUT_OF_RANGE_SCORE))

    scores = graph("Sub", term.offset, graph("Mul", sums, term.tree_gain))
    if term.dimension_count:
        logarithms = _compute_log2(graph, _find_min_distances(graph, term, in_range))
        scores = graph("Add", scores, graph("Mul", logarithms, LOG_DISTANCE_GAIN))
    scores = graph.clip(graph.cast(scores, np.float64), 0, OUT_OF_RANGE_SCORE - 1)
    scores = graph("Where", graph("Greater", overshoot, 0.0), graph.clip(graded, 0, MAX_VALID_SCORE), scores)
    return graph.cast(scores, np.int32)


def _find_min_distances(graph: GraphBuilder, term: DistanceTerm, codes: str) -> str:
    products = graph(
        "Mul", graph("Gather", codes, term.term_features, axis=1), term.term_weights / 2**WHITENING_SHIFT
    )
    whitened, prototypes = (
        graph("Floor", graph.sum_rows(products, axis=2)),
        term.prototypes.astype(np.float64),
    )
    partial = graph(
        "Add",
        graph("MatMul", whitened, -2 * prototypes.T),
        np.vecdot(prototypes, prototypes) + DISTANCE_FLOOR,
    )
    squared = graph("Add", partial, graph("ReduceSum", graph("Mul", whitened, whitened), [1]))
    nearest = graph("ReduceMin", graph("Mul", squared, term.gains / 2**GAIN_SHIFT), axes=[1], keepdims=0)
    return graph.cast(graph("Min", nearest, float(MAX_DISTANCE)), np.int64)


def _compute_log2(graph: GraphBuilder, values: str) -> str:
    """`compute_log2` of the int64 tensor `values` (rows,), each from 1 to MAX_DISTANCE."""
    powers = 1 << np.arange(MAX_DISTANCE.bit_length())
    reached = graph("GreaterOrEqual", graph("Unsqueeze", values, [1]), powers[1:])
    exponents, one = graph.sum_rows(graph.cast(reached, np.int64)), 1 << LOG_FRACTION_BITS
    mantissas = graph("Div", graph("Mul", values, one), graph("Gather", powers, exponents))
    return graph("Add", graph("Mul", graph("Sub", exponents, 1), one), mantissas)


def _sum_axis_trees(graph: GraphBuilder, integer_model: AxisIntegerModel, readings: str) -> str:
    """Use the runtime's tree operator, which numbers splits and leaves separately and has no bare leaf."""
    topology, number_type = integer_model.forest.topology, integer_model.ranges.number_type
    is_split, roots, values = topology.is_split, topology.roots, integer_model.node_values
    node_ids = np.where(is_split, np.cumsum(is_split), np.cumsum(~is_split)) - 1
    keys, left = integer_model.threshold_keys[is_split], topology.left[is_split]
    thresholds = number_type.from_keys(keys) if number_type.name == "float" else keys
    total = graph(
        "TreeEnsemble",
        readings,
        domain="ai.onnx.ml",
        n_targets=1,
        tree_roots=node_ids[roots[is_split[roots]]].tolist(),
        nodes_modes=onnx.numpy_helper.from_array(np.full(len(keys), BRANCH_LT, np.uint8)),
        nodes_featureids=integer_model.splits.feature[is_split].tolist(),
        nodes_splits=onnx.numpy_helper.from_array(thresholds.astype(np.float64)),
        nodes_truenodeids=node_ids[left].tolist(),
        nodes_trueleafs=(1 - is_split[left]).tolist(),
        nodes_falsenodeids=node_ids[left + 1].tolist(),
        nodes_falseleafs=(1 - is_split[left + 1]).tolist(),
        leaf_targetids=[0] * int((~is_split).sum()),
        leaf_weights=onnx.numpy_helper.from_array(values[~is_split].astype(np.float64)),
    )
    return graph(
        "Add", graph.cast(graph("Squeeze", total, [1]), np.int64), values[roots[~is_split[roots]]].sum()
    )


def _sum_hyperplane_trees(graph: GraphBuilder, integer_model: HyperplaneIntegerModel, readings: str) -> str:
    """Scan over the trees, so that memory is proportional to rows rather than rows x trees."""
    topology, hyperplanes = integer_model.forest.topology, integer_model.hyperplanes
    codes = _quantize_readings(graph, integer_model, readings)
    features = graph.add_constant(hyperplanes.features.astype(np.int32))
    weights = graph.add_constant(hyperplanes.weights.astype(np.int32))
    offsets = graph.add_constant(np.where(topology.is_split, hyperplanes.offset, np.iinfo(np.int64).max))
    left, zeros = graph.add_constant(topology.left), graph("Mul", graph("Gather", codes, 0, axis=1), 0)
    ones = graph.add_constant(np.ones(hyperplanes.weights.shape[1], np.int64))

    body = GraphBuilder(graph.name_counter)  # a subgraph shares the namespace of its parent
    node = body("Add", zeros, "root")
    for _ in range(topology.depth.max()):
        operands = body("GatherElements", codes, body("Gather", features, node), axis=1)
        products = body("Mul", operands, body.cast(body("Gather", weights, node), np.int64))
        goes_right = body("GreaterOrEqual", body("MatMul", products, ones), body("Gather", offsets, node))
        node = body("Add", body("Gather", left, node), body.cast(goes_right, np.int64))
    body("Add", "sum_in", body("Gather", integer_model.node_values, node), output="sum_out")
    inputs = [_declare_tensor("sum_in", np.int64, "rows"), _declare_tensor("root", np.int64)]
    subgraph = body.build_graph("tree", inputs, [_declare_tensor("sum_out", np.int64, "rows")])
    return graph("Scan", zeros, topology.roots, body=subgraph, num_scan_inputs=1)


def _quantize_readings(graph: GraphBuilder, integer_model: HyperplaneIntegerModel, readings: str) -> str:
    quantizer, max_code = integer_model.quantizer, 2 * CODE_BIAS - 1
    saturated = graph.clip(graph("Mul", readings, 2.0**quantizer.exponent), -MAX_FIXED, MAX_FIXED)
    fixed = graph.cast(saturated, np.int64)
    if quantizer.wide:
        return fixed
    offsets = graph.clip(graph.cast(graph("Sub", fixed, quantizer.origin), np.float64), 0, max_code)
    scaled = graph.clip(graph("Mul", offsets, quantizer.gain / 2.0**quantizer.shift), 0, max_code)
    return graph("Sub", graph.cast(scaled, np.int64), CODE_BIAS)


TREE_SUM_BUILDERS: dict[type[IntegerModel], Callable[[GraphBuilder, Any, str], str]] = {
    AxisIntegerModel: _sum_axis_trees,
    HyperplaneIntegerModel: _sum_hyperplane_trees,
}
