"""Reads a Spark model saved by linkedin/isolation-forest: a directory of JSON metadata and Avro nodes."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from tinyforest.common import limits
from tinyforest.common.arrays import Floats, Ints
from tinyforest.common.errors import TinyforestError, import_extra
from tinyforest.common.records import require
from tinyforest.forest.forest import Forest, average_path_length
from tinyforest.forest.splits import AxisSplits, Float32HyperplaneSplits
from tinyforest.forest.topology import TreeTopology
from tinyforest.interop.importing import ImportedForest, build_forest, convert_float32_thresholds

TWO_SAMPLE_PATH_LENGTH = 2 * np.euler_gamma - 1  # Spark applies the general formula; the paper has c(2) = 1
THRESHOLD_MARGIN = 5e-7  # Spark also alarms at the threshold itself, and sums path lengths in float32

type OptionalInt = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]  # -1 means absent


class Parameters(msgspec.Struct, rename="camel"):
    max_features: float = 1.0


class Metadata(msgspec.Struct, rename="camel"):
    num_samples: Annotated[int, msgspec.Meta(ge=2, lt=2**31)]
    num_features: OptionalInt = -1  # per tree
    total_num_features: OptionalInt = -1
    outlier_score_threshold: Annotated[float, msgspec.Meta(le=1)] = -1
    param_map: Parameters = msgspec.field(default_factory=Parameters)


class Node(msgspec.Struct, rename="camel", gc=False):
    tree: OptionalInt
    id: OptionalInt
    left_child: OptionalInt
    right_child: OptionalInt
    num_instances: OptionalInt  # at leaves only


class AxisNode(Node):
    split_attribute: OptionalInt
    split_value: float


class HyperplaneNode(Node):
    indices: tuple[OptionalInt, ...]
    weights: tuple[float, ...]
    offset: float


NODE_FORMATS: dict[str, tuple[str, type[Node]]] = {  # the Avro field and its type, by Scala class
    "IsolationForestModel": ("nodeData", AxisNode),
    "ExtendedIsolationForestModel": ("extendedNodeData", HyperplaneNode),
}


def read_spark(directory: Path, feature_count: int | None = None) -> ImportedForest:
    """Read the model saved in `directory`. `feature_count` is the row width, for old models that omit it."""
    try:
        metadata, nodes = _read_directory(directory)
        forest = _convert_forest(metadata, nodes, feature_count)
    except TinyforestError:
        raise
    except (ValueError, OSError, msgspec.MsgspecError) as error:
        raise TinyforestError(f"the Spark model {directory} is corrupt ({error}): copy it again") from error
    threshold = metadata.outlier_score_threshold
    return ImportedForest(forest, None, threshold - THRESHOLD_MARGIN if threshold > 0 else None)


def _read_directory(directory: Path) -> tuple[Metadata, list[Any]]:
    """Return the metadata, and the nodes sorted by tree and id. A corrupt file raises ValueError."""
    if not (metadata_paths := sorted(directory.glob("metadata/part-*"))):
        raise TinyforestError(
            f"{directory} is not a saved Spark model: give the directory with metadata/part-00000 and data/"
        )
    fields = msgspec.json.decode(metadata_paths[0].read_text("utf-8-sig"), type=dict[str, Any])
    if (class_name := str(fields.get("class")).rpartition(".")[2]) not in NODE_FORMATS:
        raise TinyforestError(
            f"{directory} contains a {class_name!r}: give a linkedin/isolation-forest model "
            "(a pipeline's models are in stages/)"
        )
    data_paths = sorted(directory.glob("data/[!._]*.avro"))
    require(data_paths, "data/ contains no .avro file")
    nodes = [node for path in data_paths for node in _read_nodes(path, *NODE_FORMATS[class_name])]
    require(nodes, "it has no trees")
    return msgspec.convert(fields, Metadata), sorted(nodes, key=lambda node: (node.tree, node.id))


def _read_nodes(path: Path, field: str, node_type: type[Node]) -> list[Node]:
    fastavro = import_extra("fastavro", "import", "reading a Spark model")
    import_extra("cramjam", "import", "reading a Spark model")  # Spark compresses with snappy
    try:
        with path.open("rb") as file:
            records = [record[field] | {"tree": record["treeID"]} for record in fastavro.reader(file)]
    except Exception as error:  # on corrupt input, fastavro and its codecs raise arbitrary exception types
        raise ValueError(f"{path.name} does not contain complete {field} records") from error
    return [msgspec.convert(record, node_type) for record in records]


def _convert_forest(metadata: Metadata, nodes: list[Any], feature_count: int | None) -> Forest:
    topology, node_order = _convert_topology(nodes)
    nodes = [nodes[index] for index in node_order]
    sample_counts = _propagate_sample_counts(topology, np.array([node.num_instances for node in nodes]))
    splits = _convert_axis_splits(nodes) if isinstance(nodes[0], AxisNode) else _convert_hyperplanes(nodes)
    min_feature_count = int(splits.features.max()) + 1
    feature_count = _resolve_feature_count(metadata, min_feature_count, feature_count)
    require(
        splits.features.min() >= 0 and min_feature_count <= feature_count, "a column index is out of range"
    )
    normaliser = float(_compute_path_lengths(metadata.num_samples))
    return build_forest(
        feature_count, normaliser, topology, splits, sample_counts, _compute_path_lengths(sample_counts)
    )


def _compute_path_lengths(sample_counts: Ints | int) -> Floats:
    return np.where(np.equal(sample_counts, 2), TWO_SAMPLE_PATH_LENGTH, average_path_length(sample_counts))


def _convert_topology(nodes: list[Node]) -> tuple[TreeTopology, Ints]:
    links = np.array([(node.tree, node.id, node.left_child, node.right_child) for node in nodes])
    tree_ids, node_ids, *child_ids = links.T
    unique_tree_ids, roots = np.unique(tree_ids, return_index=True)
    limits.require_at_most(len(roots), limits.MAX_TREES, "trees", "lower numEstimators")
    require(np.array_equal(unique_tree_ids, np.arange(len(roots))), "some trees are missing")
    require((roots[tree_ids] + node_ids == np.arange(len(nodes))).all(), "a node is missing or repeated")
    require((np.max(child_ids, axis=0) < np.bincount(tree_ids)[tree_ids]).all(), "a node's child is missing")
    left, right = (np.where(ids < 0, -1, ids + roots[tree_ids]) for ids in child_ids)
    topology, node_order = TreeTopology.from_links(roots, left, right)
    require(len(np.unique(node_order)) == len(nodes), "a node has no parent")
    return topology, node_order


def _propagate_sample_counts(topology: TreeTopology, counts: Ints) -> Ints:
    """Set `counts` (nodes,) at each split to the sum over its leaves, in place, and return it."""
    require((counts >= 0)[~topology.is_split].all(), "a leaf has no sample count")
    for splits in reversed(topology.list_split_levels()):
        counts[splits] = counts[topology.left[splits]] + counts[topology.left[splits] + 1]
    return counts


def _convert_axis_splits(nodes: list[AxisNode]) -> AxisSplits:
    features = np.array([node.split_attribute if node.left_child >= 0 else 0 for node in nodes])
    thresholds = np.array([node.split_value for node in nodes])
    return AxisSplits(features, convert_float32_thresholds(np.nextafter(thresholds, -np.inf)))


def _convert_hyperplanes(nodes: list[HyperplaneNode]) -> Float32HyperplaneSplits:
    shape = len(nodes), max(1, *(len(node.indices) for node in nodes))
    limits.require_at_most(shape[1], limits.MAX_COLUMNS, "columns", "fit it on fewer")
    features, weights = np.zeros(shape, np.int64), np.zeros(shape)
    for row, node in enumerate(nodes):
        require(len(node.indices) == len(node.weights), "a hyperplane's weights do not match its columns")
        require(node.indices or node.left_child < 0, "a split has no hyperplane")
        features[row, : len(node.indices)], weights[row, : len(node.indices)] = node.indices, node.weights
    return Float32HyperplaneSplits(features, weights, np.array([node.offset for node in nodes]))


def _resolve_feature_count(metadata: Metadata, min_count: int, given_count: int | None) -> int:
    """Return the row width. An old model with maxFeatures below 1 records only a lower bound on it."""
    recorded_count = metadata.total_num_features
    if recorded_count < 0 and metadata.param_map.max_features == 1:
        recorded_count = metadata.num_features
    count = recorded_count if recorded_count > 0 else max(min_count, metadata.num_features)
    if given_count is not None and (given_count < count or 0 < recorded_count < given_count):
        raise TinyforestError(f"the Spark model reads {count} columns, not {given_count}: give {count} names")
    limits.require_at_most(given_count or count, limits.MAX_COLUMNS, "columns", "fit it on fewer")
    return given_count or count
