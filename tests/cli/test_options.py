import json
import re
import subprocess
import sys

import pytest

from tests.support import ENVIRONMENT, generate_sensor_rows, get_cli_error, run_cli, write_csv
from tinyforest.model.options import Options


@pytest.fixture
def directory(tmp_path):
    write_csv(tmp_path / "log.csv", generate_sensor_rows(400)[0])
    return tmp_path


def run_json(directory, *arguments):
    return json.loads(run_cli(*arguments, "--json", cwd=directory).stdout)


def test_train_help_lists_every_option():
    text = run_cli("train", "--help", env=ENVIRONMENT | {"COLUMNS": "200", "TERM": "dumb"}).stdout
    flags = set(re.findall(r"--([a-z-]+)", text))
    assert {name.replace("_", "-") for name in Options.__struct_fields__} <= flags


def test_option_precedence_is_default_file_model_command_line(directory):
    (directory / "tinyforest.toml").write_text('trees = 7\nthreshold = "0.7"\nmax-features = 2\n')
    first = run_json(directory, "train", "log.csv", "-o", "m.json", "--trees", "9")["detectors"][0]
    assert (first["trees"], round(first["threshold"], 3)) == (9, 0.7)

    (directory / "tinyforest.toml").write_text('threshold = "0.2"\n')
    saved = run_json(directory, "update", "m.json", "log.csv")["model"]["detectors"][0]
    explicit = run_json(directory, "update", "m.json", "log.csv", "--threshold", "0.65")["model"][
        "detectors"
    ][0]
    assert (round(saved["threshold"], 3), round(explicit["threshold"], 3)) == (0.7, 0.65)


@pytest.mark.parametrize(
    ("text", "message"),
    [("tres = 7", "did you mean trees"), ("trees = ", "not TOML"), ("trees = true", "--trees")],
)
def test_invalid_config_error_names_the_file(directory, text, message):
    (directory / "tinyforest.toml").write_text(text)
    line = get_cli_error("train", "log.csv", "-o", "m.json", cwd=directory)
    assert "tinyforest.toml" in line
    assert message in line


def test_samples_accepts_count_or_fraction(directory):
    def get_root_sample_count(amount):
        run_cli("train", "log.csv", "-o", "m.json", "--samples", amount, "--trees", 1, cwd=directory)
        return json.loads((directory / "m.json").read_text())["model"]["categories"][0]["forest"][
            "sample_count"
        ][0]

    assert [get_root_sample_count(amount) for amount in ("50", "0.5", "1.0")] == [50, 200, 400]


def test_help_does_not_import_heavy_libraries():
    arguments = [sys.executable, "-X", "importtime", "-m", "tinyforest", "--help"]
    result = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, encoding="utf-8", check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "pyarrow", "jinja2"}
