"""From --loadable through --compatible-with to a verified blob, and the run-time threshold."""

import json
import re
import subprocess
import zlib

import numpy as np
import pyarrow as pa
import pytest

import tinyforest
from tests.firmware.boards import build_arduino_sketch, start_simulated_arduino
from tests.support import (
    generate_sensor_rows,
    get_cli_error,
    require_compiler,
    run_cli,
    wait_until,
    write_csv,
)
from tinyforest import TinyforestError
from tinyforest.codegen.library import LibraryInterface
from tinyforest.codegen.status import Status
from tinyforest.device.harness import HarnessClient
from tinyforest.device.port import open_port, read_available
from tinyforest.verification.blob import read_blob
from tinyforest.verification.verify import verify_export

EEPROM_SKETCH = """
#include <avr/eeprom.h>
#include <motor.h>
const uint8_t update[] PROGMEM = {%s};
const motor_input_t x[] = {%s};
uint8_t buffer[MOTOR_MAX_BLOB_BYTES];
motor_model_t model;
void loadAndPrint() {
  Serial.print(motor_model_load_eeprom(&model, 0, E2END + 1, eeprom_read_byte, buffer));
  Serial.print(' ');
  Serial.println(motor_model_score(&model, x));
}
void setup() {
  Serial.begin(115200);
  motor_model_init(&model);
  loadAndPrint();
  for (unsigned i = 0; i < sizeof update; i++) eeprom_write_byte((uint8_t *)i, pgm_read_byte(update + i));
  loadAndPrint();
  eeprom_write_byte((uint8_t *)40, (uint8_t)~pgm_read_byte(update + 40));
  loadAndPrint();
}
void loop() {}
"""


def generate_other_unit(row_count=600, fault_rate=0.0):
    rows, labels = generate_sensor_rows(row_count, seed=5, fault_rate=fault_rate)
    return (rows * [2, 1, 1, 1] + [9, 0.001, -20, 500]).astype(np.float32), labels


def generate_signal(amplitude, seed, row_count=6000):
    noise = np.random.default_rng(seed).normal(size=(row_count, 2))
    return np.round(amplitude * (np.sin(np.arange(row_count) * 0.7)[:, None] + noise / 3))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A loadable export, and the blob of a model that was trained for it on another unit."""
    directory = tmp_path_factory.mktemp("fleet")
    write_csv(directory / "first.csv", generate_sensor_rows(600)[0])
    write_csv(directory / "second.csv", generate_other_unit()[0][:, ::-1], ["x3", "x2", "x1", "x0"])
    run_cli("export", "first.csv", "--loadable", "--board", "uno", "-o", "motor", cwd=directory)
    run_cli("train", "second.csv", "--compatible-with", "motor", "-o", "second.json", cwd=directory)
    run_cli("export", "second.json", "--format", "blob", "-o", "second.bin", cwd=directory)
    return directory


def test_blob_holds_the_retrained_model(fleet):
    first, second = (tinyforest.load(fleet / name) for name in ("motor/model.json", "second.json"))
    rows, content = generate_other_unit()[0], (fleet / "second.bin").read_bytes()
    blob = read_blob(fleet / "second.bin", first.integer_model)
    np.testing.assert_array_equal(blob.integer_model.compute_raw_scores(rows), second.raw(rows))
    assert second.predict(rows).mean() < 0.05 < 0.9 < first.predict(rows).mean()
    assert content[-4:] == zlib.crc32(content[:-4]).to_bytes(4, "little")
    assert second.options.compatible_with is None


@pytest.mark.parametrize("target", [("host",), ("emulator",), ("emulator", "--board", "cortex-m4")])
def test_verify_scores_with_the_blob(fleet, target):
    if target != ("host",):
        require_compiler("cortex-m4" if "cortex-m4" in target else "avr")
    arguments = ("motor", "--blob", "second.bin", "--data", "second.csv", "--json", "--on", *target)
    result = json.loads(run_cli("verify", *arguments, cwd=fleet).stdout)
    assert tinyforest.load(fleet / "second.json").hash.startswith(result["model_hash"])
    assert (result["data_rows"], result["notes"]) == (600, [])


def test_harness_takes_a_blob_over_the_port(fleet):
    sketch = fleet / "motor/lib/motor/examples/Harness/Harness.ino"
    image, _ = build_arduino_sketch(sketch, fleet / "motor/lib", "uno", fleet / "harness-build")
    first, content = tinyforest.load(fleet / "motor/model.json"), (fleet / "second.bin").read_bytes()
    rows = generate_sensor_rows(5)[0]
    with start_simulated_arduino(fleet, image) as port_name:
        assert verify_export(fleet / "motor", on=port_name, blob=fleet / "second.bin").built_rows > 50
        with open_port(port_name, 115200) as port:
            client = HarnessClient(port, LibraryInterface.from_model(first.integer_model, "motor"), 60, "")
            assert client.read_model_hash() == first.hash
            assert client.load_blob(content[:-1] + bytes([content[-1] ^ 1])) == (
                Status.BAD_CRC,
                first.hash[:8],
            )
            np.testing.assert_array_equal(client.run(rows).raw, first.raw(rows))


def test_uno_loads_from_eeprom_and_keeps_the_model_when_that_is_corrupted(fleet):
    row = generate_other_unit()[0][:1]
    (sketch := fleet / "Update" / "Update.ino").parent.mkdir()
    values = (list((fleet / "second.bin").read_bytes()), row[0].tolist())
    sketch.write_text(EEPROM_SKETCH % tuple(", ".join(map(str, each)) for each in values), encoding="utf-8")
    image, _ = build_arduino_sketch(sketch, fleet / "motor/lib", "uno", fleet / "update-build")
    received = bytearray()
    with start_simulated_arduino(fleet, image) as port_name, open_port(port_name, 115200) as port:
        wait_until(lambda: received.extend(read_available(port)) or received.count(b"\n") >= 3, 120)
    old, new = (tinyforest.load(fleet / name).raw(row)[0] for name in ("motor/model.json", "second.json"))
    assert list(map(int, received.split())) == [Status.BAD_VERSION, old, Status.OK, new, Status.BAD_CRC, new]


@pytest.mark.parametrize(
    "options",
    [
        {"window": 64, "hop": 32, "steady": "2/3"},
        {"window": 16, "window_features": "mean,rms,p2p", "select": "none", "trees": 5, "samples": 16},
        {"smooth": 4, "active": "a > -150"},
        {"feature": "product=a*b", "range": "a=-3000:3000"},
    ],
)
def test_pipeline_firmware_loads_a_retrained_and_updated_model(options, tmp_path):
    def create_table(amplitude, seed):
        return pa.table(dict(zip("ab", generate_signal(amplitude, seed, 3000).T, strict=True)))

    export = tinyforest.train(create_table(100, 0), loadable=True, **options).export(tmp_path / "unit")
    data = create_table(170, 1)
    retrained = tinyforest.train(data, compatible_with=export.model_file).update(create_table(180, 2))
    retrained.export_blob(tmp_path / "unit.bin")
    assert verify_export(export.folder, data, blob=tmp_path / "unit.bin").data_rows == 3000
    assert retrained.predict(data).mean() < 0.1


def test_firmware_with_trees_loads_labelled_and_unlabelled_models(tmp_path):
    export = tinyforest.train(*generate_sensor_rows(800, fault_rate=0.05), loadable=True).export(
        tmp_path / "unit"
    )
    rows, labels = generate_other_unit(800, fault_rate=0.05)
    for given_labels in (labels, None):
        retrained = tinyforest.train(rows, given_labels, compatible_with=export.folder)
        assert bool(retrained.category_model.tree_count) == (given_labels is not None)
        retrained.export_blob(tmp_path / "unit.bin")
        verify_export(export.folder, rows, blob=tmp_path / "unit.bin")


def test_firmware_without_trees_gets_none_from_labels(fleet):
    retrained = tinyforest.train(*generate_other_unit(fault_rate=0.05), compatible_with=fleet / "motor")
    assert retrained.category_model.tree_count == 0
    assert any("no code for trees" in note for note in retrained.category_model.metrics.notes)


def test_each_category_gets_a_blob_for_one_firmware(fleet, tmp_path):
    rows = np.vstack([generate_sensor_rows(200)[0], generate_other_unit(200)[0]])
    log = write_csv(
        tmp_path / "units.csv", np.c_[rows, np.repeat([7, 8], 200)], ["x0", "x1", "x2", "x3", "unit"]
    )
    options = ("--compatible-with", fleet / "motor", "--category", "unit", "--format", "blob", "--all")
    run_cli("export", log, *options, "-o", tmp_path / "blobs")
    hashes = {
        verify_export(fleet / "motor", blob=tmp_path / f"blobs/{unit}.bin").model_hash for unit in (7, 8)
    }
    assert len(hashes) == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"loadable": True, "kind": "extended"}, "extended trees cannot be loaded"),
        ({"loadable": True, "optimize": "speed"}, "--optimize speed"),
        ({"compatible_with": "motor", "kind": "pairwise"}, "pairwise trees cannot be loaded"),
        ({"compatible_with": "motor", "window": 8}, "--window 8 conflicts"),
        ({"compatible_with": "motor", "select": "none"}, "as it is a pure forest"),
        ({"compatible_with": "motor", "range": "x0=-50:50"}, "check of valid ranges"),
        ({"compatible_with": "first.csv"}, "is not a tinyforest model"),
    ],
)
def test_unsupported_training_is_refused(fleet, options, expected, monkeypatch):
    monkeypatch.chdir(fleet)
    with pytest.raises(TinyforestError, match=expected):
        tinyforest.train(generate_other_unit(200)[0], **options)


def test_unsuitable_blob_is_refused_in_one_line(fleet, tmp_path):
    other = tinyforest.train(generate_sensor_rows(200)[0][:, :3])
    other.export_blob(tmp_path / "other.bin")
    (tmp_path / "short.bin").write_bytes((fleet / "second.bin").read_bytes()[:-1])
    assert "another pipeline" in get_cli_error("verify", fleet / "motor", "--blob", tmp_path / "other.bin")
    for directory, path, expected in (
        (fleet / "motor", tmp_path / "short.bin", "truncated"),
        (fleet / "motor", fleet / "first.csv", "is not a blob"),
        (fleet / "motor", tmp_path / "missing.bin", "cannot read"),
        (other.export(tmp_path / "fixed").folder, tmp_path / "other.bin", "with --loadable"),
    ):
        with pytest.raises(TinyforestError, match=expected):
            verify_export(directory, blob=path)
    with pytest.raises(TinyforestError, match="--learn-on-device"):
        tinyforest.train(generate_sensor_rows(200)[0], learn_on_device=True).export_blob(
            tmp_path / "learner.bin"
        )
    with pytest.raises(TinyforestError, match="is not a blob"):
        other.export_blob(fleet / "first.csv")


@pytest.mark.parametrize(("row_count", "expected_rates"), [(100, ["10"]), (4000, ["10", "1", "0_1"])])
def test_header_lists_the_thresholds_that_the_data_supports(row_count, expected_rates, tmp_path):
    rows = generate_sensor_rows(row_count)[0]
    detector = tinyforest.train(rows)
    assert "threshold_apply" in detector.export(tmp_path, name="unit").verification.functions
    header = (tmp_path / "lib/unit/src/unit.h").read_text(encoding="utf-8")
    thresholds = dict(re.findall(r"#define UNIT_THRESHOLD_(\w+)_PERCENT (\d+)", header))
    assert list(thresholds) == expected_rates
    assert int(thresholds["10"]) == tinyforest.train(rows, false_alarms="10%").category_model.threshold
    assert 0.03 < (detector.raw(generate_sensor_rows(4000, seed=1)[0]) > int(thresholds["10"])).mean() < 0.2


def test_run_time_threshold_debounces_as_a_compiled_one_does(tmp_path):
    rows = generate_sensor_rows(400)[0]
    detector = tinyforest.train(rows, steady="2/4", select="none", trees=5)
    detector.export(tmp_path, name="unit")
    lowered = detector.with_threshold("60%")
    (tmp_path / "main.c").write_text(
        f"""#include <stdio.h>
        #include "lib/unit/src/unit.c"
        int main(void) {{
            unit_input_t x[UNIT_N_INPUTS]; unit_state_t state; unit_result_t result;
            unit_threshold_t threshold;
            unit_init(&state);
            unit_threshold_init(&threshold);
            if (unit_threshold_set(&threshold, {lowered.category_model.threshold})) return 1;
            while (fread(x, sizeof x, 1, stdin) && unit_push(&state, x, &result))
                putchar(unit_threshold_apply(&threshold, result.score));
        }}""",
        encoding="utf-8",
    )
    subprocess.run(["gcc", "main.c"], cwd=tmp_path, check=True)
    output = subprocess.run(["./a.out"], cwd=tmp_path, input=rows.tobytes(), capture_output=True, check=True)
    assert list(output.stdout) == lowered.predict(rows).tolist() != detector.predict(rows).tolist()
