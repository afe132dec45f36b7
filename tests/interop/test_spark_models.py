"""Imported Spark models, against Spark's saved scores and hand-computed values."""

import json
import random
import shutil

import fastavro
import numpy as np
import pytest

from tests.codegen.support import quantize_unbounded
from tests.support import get_public_data_path
from tinyforest.common.errors import TinyforestError
from tinyforest.interop.spark import read_spark

SCHEMA = {"id": "int", "leftChild": "int", "rightChild": "int", "splitAttribute": "int"}
SCHEMA |= {"splitValue": "double", "numInstances": "long"}
# Column 1 below 0.5 reaches a leaf of 2 rows, and the rest one of 1.
STUMP = [(0, 0, 1, 2, 1, 0.5, -1), (0, 1, -1, -1, -1, 0.0, 2), (0, 2, -1, -1, -1, 0.0, 1)]


def write_spark_model(directory, nodes=STUMP, part_count=1, **metadata):
    def create_schema(name, fields):
        return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields.items()]}

    schema = create_schema("top", {"treeID": "int", "nodeData": create_schema("node", SCHEMA)})
    records = [{"treeID": tree, "nodeData": dict(zip(SCHEMA, node, strict=True))} for tree, *node in nodes]
    for name in ("data", "metadata"):
        (directory / name).mkdir(exist_ok=True)
    for part in range(part_count):
        with (directory / "data" / f"part-{part}.avro").open("wb") as file:
            fastavro.writer(file, schema, records[part::part_count], codec="snappy")
    defaults = {"class": "com.linkedin.relevance.isolationforest.IsolationForestModel", "numSamples": 3}
    defaults |= {"numFeatures": 2, "outlierScoreThreshold": -1.0, "paramMap": {"numEstimators": 100}}
    (directory / "metadata" / "part-00000").write_text(json.dumps(defaults | metadata))
    return directory


@pytest.fixture(scope="module")
def spark_results():
    """The scores and verdicts that Spark saved, and their input rows."""
    path = get_public_data_path("spark-models", "mammography", "mammographyOutlierScores.csv")
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    return table[:, 1], table[:, 2] == 1, table[:, 4:].astype(np.float32, order="C")


def test_scores_and_verdicts_match_spark(spark_results):
    scores, verdicts, rows = spark_results
    imported = read_spark(get_public_data_path("spark-models", "mammography"))
    actual = imported.forest.score(rows)
    assert np.abs(actual - scores).max() < 1e-6
    assert np.abs(quantize_unbounded(imported.forest).compute_raw_scores(rows) / 65535 - scores).max() < 0.001
    assert np.array_equal(actual > imported.threshold, verdicts)


@pytest.mark.parametrize(("name", "contamination"), [("standard", 0.02), ("extended", 0.0232)])
def test_threshold_reproduces_requested_contamination(spark_results, name, contamination):
    imported = read_spark(get_public_data_path("spark-models", name))
    assert imported.forest.kind == name
    assert (imported.forest.score(spark_results[2]) > imported.threshold).mean() == pytest.approx(
        contamination, 0.02
    )


def test_hyperplanes_match_direct_traversal_of_avro_records(spark_results):
    directory, rows = get_public_data_path("spark-models", "extended"), spark_results[2]
    with next(directory.glob("data/*.avro")).open("rb") as file:
        nodes = {
            (r["treeID"], r["extendedNodeData"]["id"]): r["extendedNodeData"] for r in fastavro.reader(file)
        }
    total = np.zeros(len(rows))

    def compute_path_length(n):
        return 2 * (np.log(n - 1) + 0.5772156649) - 2 * (n - 1) / n if n > 1 else 0

    def add_path_lengths(tree, node, row_indices, depth):
        if node["leftChild"] < 0:
            total[row_indices] += depth + compute_path_length(node["numInstances"])
            return
        products = rows[row_indices][:, node["indices"]] * np.float32(node["weights"])
        left = products.sum(axis=1, dtype=np.float64) < node["offset"]
        add_path_lengths(tree, nodes[tree, node["leftChild"]], row_indices[left], depth + 1)
        add_path_lengths(tree, nodes[tree, node["rightChild"]], row_indices[~left], depth + 1)

    for tree in range(100):
        add_path_lengths(tree, nodes[tree, 0], np.arange(len(rows)), 0)
    expected, forest = 2 ** (-total / 100 / compute_path_length(256)), read_spark(directory).forest
    assert np.abs(forest.score(rows) - expected).max() < 1e-6
    assert np.abs(quantize_unbounded(forest).compute_raw_scores(rows) / 65535 - expected).max() < 0.001


def test_stump_matches_hand_computed_scores(tmp_path):
    imported = read_spark(write_spark_model(tmp_path, part_count=2))
    rows = np.array([[9, np.nextafter(np.float32(0.5), 0)], [9, 0.5]], np.float32)
    assert imported.forest.score(rows) == pytest.approx(2 ** (-np.array([1.154431, 1]) / 1.207392))
    assert (imported.threshold, imported.names) == (None, None)


@pytest.mark.parametrize(
    ("metadata", "given_count", "expected_count"),
    [
        ({"numFeatures": 4}, None, 4),
        ({"numFeatures": 1, "totalNumFeatures": 7, "paramMap": {"maxFeatures": 0.2}}, None, 7),
        ({"numFeatures": 1, "paramMap": {"maxFeatures": 0.5}}, None, 2),
        ({"numFeatures": 1, "paramMap": {"maxFeatures": 0.5}}, 3, 3),
    ],
)
def test_feature_count_is_read_from_old_or_new_metadata(tmp_path, metadata, given_count, expected_count):
    assert (
        read_spark(write_spark_model(tmp_path, **metadata), given_count).forest.feature_count
        == expected_count
    )


def test_mismatched_feature_count_is_rejected(tmp_path):
    with pytest.raises(TinyforestError, match="2 columns, not 3"):
        read_spark(write_spark_model(tmp_path), 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes": []}, "no trees"),
        ({"nodes": STUMP[:2]}, "child is missing"),
        ({"nodes": STUMP * 2}, "repeated"),
        ({"nodes": [(1, *node[1:]) for node in STUMP]}, "trees are missing"),
        ({"nodes": [(0, 0, 0, 2, 1, 0.5, -1), *STUMP[1:]]}, "cycle"),
        ({"nodes": [(0, 0, 1, 1, 1, 0.5, -1), *STUMP[1:]]}, "no parent"),
        ({"nodes": [(0, 0, 1, 2, 1, np.nan, -1), *STUMP[1:]]}, "not finite"),
        ({"nodes": [(0, 0, 1, 2, 2, 0.5, -1), *STUMP[1:]]}, "out of range"),
        ({"numSamples": 1}, "numSamples"),
        ({"totalNumFeatures": 10**9}, "limit"),
        ({"class": "org.apache.spark.ml.PipelineModel"}, "stages/"),
        ({"class": "ExtendedIsolationForestModel"}, "extendedNodeData"),
    ],
)
def test_corrupt_model_is_rejected(tmp_path, changes, message):
    with pytest.raises(TinyforestError, match=message):
        read_spark(write_spark_model(tmp_path, **changes))


@pytest.mark.parametrize(
    ("missing", "message"), [("data", "no .avro"), ("metadata", "not a saved Spark model")]
)
def test_missing_subdirectory_is_rejected(tmp_path, missing, message):
    shutil.rmtree(write_spark_model(tmp_path) / missing)
    with pytest.raises(TinyforestError, match=message):
        read_spark(tmp_path)


@pytest.mark.parametrize("file_name", ["data/part-0.avro", "metadata/part-00000"])
def test_fuzzed_files_raise_only_one_line_errors(tmp_path, file_name):
    path, rng, errors = write_spark_model(tmp_path) / file_name, random.Random(0), []
    original = path.read_bytes()
    for index in range(len(original)):
        for corrupted in (original[:index], original[:index] + rng.randbytes(1) + original[index + 1 :]):
            path.write_bytes(corrupted)
            try:
                read_spark(tmp_path)
            except TinyforestError as error:
                errors.append(str(error))
    assert len(errors) > len(original) and not any("\n" in error for error in errors)
