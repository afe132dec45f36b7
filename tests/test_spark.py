import sys

import numpy as np
import pandas as pd
import pytest

import tinyforest
from tests.support import ROOT, require_program
from tinyforest.common.errors import TinyforestError

pyspark = pytest.importorskip("pyspark", reason='needs pyspark: pip install ".[spark]"')

from tinyforest import spark  # noqa: E402

PARTITION_SIZES = [0, 40, 70_000, 0, 9_960]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    require_program("java", "default-jre-headless")
    settings = {
        "spark.master": "local[1]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("PYTHONPATH", str(ROOT))
        with pyspark.sql.SparkSession.builder.config(map=settings).getOrCreate() as spark_session:
            yield spark_session


@pytest.fixture(scope="module")
def log():
    rng, row_count = np.random.default_rng(0), sum(PARTITION_SIZES)
    rows = pd.DataFrame(
        {
            "millis": 10 * np.arange(row_count),
            "site": rng.choice(["north", "south"], row_count),
            "motor.temp": rng.normal(60, 2, row_count),
            "part": np.repeat(np.arange(len(PARTITION_SIZES)), PARTITION_SIZES) + rng.random(row_count),
            "anomaly": 0,
        }
    )
    rows.loc[[5, 20, 75_000], ["motor.temp", "anomaly"]] = 70, 1
    rows.loc[[7, 50_000], "motor.temp"] = np.nan
    return rows


@pytest.fixture(scope="module")
def frame(session, log):
    """Each partition of the range holds one index, which selects that partition's rows."""
    indices = session.range(len(PARTITION_SIZES), numPartitions=len(PARTITION_SIZES))
    schema, rows = session.createDataFrame(log[:1]).schema, log

    def select_rows(batches):
        for batch in batches:
            for index in batch["id"]:
                yield rows[rows["part"].astype(int) == index]

    return indices.mapInPandas(select_rows, schema).persist()


def test_uneven_and_empty_partitions_are_sampled_without_bias(frame, log):
    detector = spark.fit(frame, label="anomaly", ignore="site", trees=10, select="none")
    reservoir = detector.category_model.reservoir
    sample = reservoir.to_sample()
    assert (detector.columns, detector.options.id) == (("motor.temp", "part"), ("millis",))
    assert (reservoir.rows_seen, reservoir.rows_left_out, (sample.labels == 1).sum()) == (79_998, 2, 3)
    readings = log.dropna()[list(detector.columns)].to_numpy(np.float32)
    assert np.array_equal(sample.values, readings[sample.positions])
    sampled_counts = np.bincount(sample.values[sample.uniform_mask, 1].astype(int))
    expected = np.array(PARTITION_SIZES) * reservoir.capacity / sum(PARTITION_SIZES)
    assert (abs(sampled_counts - expected) <= 4 * np.sqrt(expected)).all()


def test_fit_matches_local_training_when_the_log_fits_the_reservoir(frame, log):
    options = {
        "label": "anomaly",
        "category": "site",
        "feature": "twice=2*part",
        "trees": 10,
        "select": "none",
    }
    subset = log[log["millis"] % 40 == 0]
    fitted = spark.fit(frame.where("millis % 40 = 0"), **options)
    assert np.array_equal(fitted.raw(subset), tinyforest.train(subset, **options).raw(subset))


def test_scores_match_local_scores(frame, log):
    detector = tinyforest.train(log[:5000], label="anomaly", category="site", trees=10, select="none")
    scored = spark.score(detector, frame).toArrow().to_pandas()
    assert list(scored) == [*list(log)[:-1], "input_anomaly", "score", "raw", "anomaly", "reason"]
    assert np.array_equal(scored["millis"], log["millis"])
    assert np.array_equal(scored["raw"], detector.raw(log))
    assert np.array_equal(scored["score"], detector.score(log))
    assert np.array_equal(scored["anomaly"], detector.predict(log))
    assert scored["reason"][7] == "motor.temp is not a number"


def test_invalid_arguments_raise_tinyforest_error(frame, log):
    with pytest.raises(TinyforestError, match=r'has the label "(north|south)"'):
        spark.fit(frame, label="site")
    with pytest.raises(TinyforestError, match="rows in order"):
        spark.fit(frame, window=8)
    with pytest.raises(TinyforestError, match="no column part"):
        spark.score(tinyforest.train(log[["part"]][40:200], select="none"), frame.drop("part"))
