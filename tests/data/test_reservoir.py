from functools import reduce

import numpy as np
import pytest

from tinyforest.data.arrow import from_strings
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED, Batch, group_by_category
from tinyforest.data.reservoir import Reservoir, ReservoirSampler


def create_batch(values, labels=UNLABELLED, **parts):
    values = np.asarray(values, float).reshape(len(values), -1) if len(values) else np.empty((0, 1))
    return Batch(
        values, np.broadcast_to(labels, len(values)).astype(np.int8), np.arange(len(values)), **parts
    )


def sample_batches(*batches, capacity=100, seed=0, **options):
    sampler = ReservoirSampler(batches[0].values.shape[1], capacity, seed, **options)
    for item in batches:
        sampler.add_batch(item)
    return sampler.get_reservoir()


def get_uniform_rows(reservoir):
    sample = reservoir.to_sample()
    return sample.values[sample.uniform_mask, 0]


def assert_uniform(draws, total):
    counts = np.histogram(np.concatenate(draws), 10, (0, total))[0]
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 27.9  # chi-squared, 9 degrees, p = 0.001


def test_log_below_capacity_is_kept_in_order():
    sample = sample_batches(create_batch([3, 1]), create_batch([2])).to_sample()
    assert (sample.values.tolist(), sample.weights.tolist()) == ([[3], [1], [2]], [1, 1, 1])


def test_sample_is_uniform_regardless_of_labels():
    log = create_batch(np.arange(5000), np.repeat([FAULT, NORMAL, UNLABELLED], [200, 800, 4000]))
    draws = [get_uniform_rows(sample_batches(log, seed=seed)) for seed in range(100)]
    assert {len(rng) for rng in draws} == {100}
    assert_uniform(draws, 5000)


def test_sample_is_independent_of_batching_and_invalid_rows(monkeypatch):
    monkeypatch.setattr("tinyforest.data.reservoir.FLUSH_CELL_COUNT", 1)
    log = create_batch(np.arange(3000), np.arange(3000) % 3 - 1)
    parts = [log.take(rows) for rows in np.split(np.arange(3000), [1, 1, 700, 2999])]
    parts.insert(3, create_batch([np.nan, np.inf, 5], errors={2: "cut"}))
    whole, chunked = sample_batches(log), sample_batches(*parts)
    for field in ("values", "labels", "positions", "weights", "uniform_mask"):
        assert np.array_equal(getattr(whole.to_sample(), field), getattr(chunked.to_sample(), field))
    assert (chunked.rows_seen, chunked.rows_left_out) == (3000, 3)


def test_rare_faults_are_all_kept_and_weighted():
    labels = np.repeat([FAULT, NORMAL, UNLABELLED], [7, 1000, 98_993])
    sample = sample_batches(create_batch(np.arange(100_000), labels)).to_sample()
    for label, kept, seen in [(FAULT, 7, 7), (NORMAL, 100, 1000)]:
        assert (sample.labels == label).sum() == kept
        assert sample.weights[sample.labels == label].sum() == pytest.approx(seen)
    assert sample.weights.sum() == pytest.approx(100_000)


def test_extrema_cover_all_rows_except_faults():
    extrema = (
        sample_batches(create_batch(np.arange(50_000)), create_batch([-9e9, 9e9], FAULT)).to_sample().extrema
    )
    assert (extrema.lowest[0, 0], extrema.highest[0, 0], extrema.row_count) == (0, 49_999, 50_000)


def test_pool_size_is_capped_in_bytes(monkeypatch):
    monkeypatch.setattr("tinyforest.data.reservoir.MAX_POOL_BYTES", 8000)
    assert sample_batches(create_batch(np.ones((500, 50)))).values.nbytes == 8000


def test_uneven_partitions_merge_without_bias():
    parts = [create_batch(rows) for rows in np.split(np.arange(5000), [0, 30, 30, 600])]
    merged = [
        reduce(
            Reservoir.merge,
            (sample_batches(part, seed=seed, stream=index) for index, part in enumerate(parts)),
        )
        for seed in range(100)
    ]
    assert_uniform([get_uniform_rows(item) for item in merged], 5000)
    assert np.array_equal(merged[0].positions, merged[0].values[:, 0])


@pytest.mark.parametrize(
    ("history_row_count", "acceptance", "expected_fraction"),
    [(50, 1, 8 / 9), (199, 0.5, 2 / 3), (20_000, 0.25, 0.5)],
)
def test_history_weight_is_capped_at_four_capacities(history_row_count, acceptance, expected_fraction):
    old = [sample_batches(create_batch(np.zeros(history_row_count)), seed=seed) for seed in range(60)]
    new = [
        sample_batches(create_batch(np.ones(400)), seed=seed, resume=item) for seed, item in enumerate(old)
    ]
    assert (old[0].acceptance_probability, new[0].rows_seen) == (acceptance, history_row_count + 400)
    assert np.mean([get_uniform_rows(item) for item in new]) == pytest.approx(expected_fraction, abs=0.025)


def test_fault_pool_is_not_evicted_by_normal_rows():
    old = sample_batches(create_batch(np.zeros(50_000)), create_batch(np.full(50, 9), FAULT))
    new = sample_batches(create_batch(np.zeros(50_000)), create_batch(np.full(50, 8), FAULT), resume=old)
    assert (new.values == 9).sum() == (new.values == 8).sum() == 50


def test_extrema_expire_with_last_row_of_their_segment():
    reservoir, lowest = sample_batches(create_batch(np.linspace(0, 1, 1000))), []
    for _ in range(60):
        reservoir = sample_batches(create_batch(np.linspace(10, 11, 150)), resume=reservoir)
        lowest.append(reservoir.to_sample().extrema.lowest[0, 0])
        assert lowest[-1] == (0 if reservoir.values.min() <= 1 else 10)
    assert (lowest[0], lowest[-1]) == (0, 10)
    assert len(reservoir.segments) < 40


@pytest.mark.parametrize(
    "corruption",
    [{"keys": np.zeros(1)}, {"labels": np.array([0, 5], np.int8)}, {"segments": ()}, {"capacity": 0}],
)
def test_corrupt_reservoir_is_rejected(corruption):
    with pytest.raises(ValueError, match="reservoir"):
        sample_batches(create_batch([1, 2])).replace(**corruption)


def test_group_by_category_uses_all_columns():
    text = {"site": from_strings(list("abaab")), "unit": from_strings(list("11211"))}
    log = create_batch(range(5), text=text, errors={3: "cut", 4: "empty"})
    groups = {key: rows.tolist() for key, rows in group_by_category(log, ["site", "unit"])}
    assert groups == {("a", "1"): [0, 3], ("b", "1"): [1, 4], ("a", "2"): [2]}
    part = log.take(np.array([0, 3]))
    assert (part.errors, part.text["site"].to_pylist()) == ({3: "cut"}, ["a", "a"])


@pytest.mark.parametrize("batch_count", [1, 40])
def test_rare_labelled_normals_survive_without_biasing_the_sample(batch_count):
    values = np.random.default_rng(0).normal(size=200_000)
    values[::20_000] = 100 + np.arange(10)
    batches = (create_batch(part, NORMAL) for part in np.split(values, batch_count))
    sample = sample_batches(*batches, capacity=1000).to_sample()
    assert np.sort(sample.values[sample.values > 50]).tolist() == list(range(100, 110))
    assert len(sample.values) <= 1011
    assert np.average(sample.values[:, 0] > 50, weights=sample.weights) < 0.002
