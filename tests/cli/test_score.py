import json
import subprocess

import numpy as np
import pytest

import tinyforest
from tests.support import (
    COMMAND,
    ENVIRONMENT,
    generate_sensor_rows,
    get_cli_error,
    parse_csv,
    run_cli,
    write_csv,
)

NAMES = ["amps", "flow", "temp", "pressure"]
NORMAL, ANOMALOUS = "0,0.002,40,101325", "2.9,0.0008,52,101500"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("score")
    rows = np.column_stack([np.arange(2000) * 250, generate_sensor_rows()[0]])
    result = run_cli(
        "train", write_csv(directory / "log.csv", rows, ["millis", *NAMES]), "-o", directory / "m.json"
    )
    assert "millis" in result.stdout.partition("Note")[2]
    return directory / "m.json"


def score_text(model, text, *options, status=2):
    return run_cli("score", model, "-", *options, input=text, status=status)


def test_score_prints_ids_first_and_exits_0_without_anomalies(model):
    (row,) = parse_csv(score_text(model, f"millis,{','.join(NAMES)}\n999999999,{NORMAL}\n", status=0).stdout)
    raw = tinyforest.load(model).raw([[0, 0.002, 40, 101325]])[0]
    assert list(row) == ["millis", "score", "raw", "anomaly", "reason"]
    assert (row["millis"], row["raw"], row["anomaly"], row["reason"]) == ("999999999", str(raw), "0", "")
    assert float(row["score"]) == pytest.approx(raw / 65535, abs=1e-6)


def test_invalid_cell_alarms_with_column_in_reason(model):
    lines = [",".join(NAMES), "1e6,0.002,40,101325", "0,,40,101325", "0,0.002,oops,101325", "0,0.002,40,inf"]
    rows = parse_csv(score_text(model, "\n".join([*lines, NORMAL, ""])).stdout)
    assert [row["raw"] == "65535" for row in rows] == [True] * 4 + [False]
    assert all(name in row["reason"] for name, row in zip(NAMES, rows, strict=False))


def test_only_anomalies_show_jsonl_and_summary_combine(model):
    text = f"host,{','.join(NAMES)}\na,{NORMAL}\nb,{ANOMALOUS}\nc,{NORMAL}\n"
    result = score_text(
        model, text, "--id", "host", "--show", "temp", "--only-anomalies", "--jsonl", "--summary"
    )
    (row,) = map(json.loads, result.stdout.splitlines())
    assert (row["host"], row["temp"], row["anomaly"]) == ("b", "52", 1)
    assert result.stderr.split()[-3:] == ["all", "3", "1"]


def test_json_counts_follow_threshold_option(model):
    text = f"{','.join(NAMES)}\n{NORMAL}\n{ANOMALOUS}\n"
    assert json.loads(score_text(model, text, "--json").stdout)["anomalies"] == 1
    assert json.loads(score_text(model, text, "--json", "--threshold", "0.1").stdout)["anomalies"] == 2
    assert (
        json.loads(score_text(model, text, "--json", "--threshold", "1s", status=0).stdout)["anomalies"] == 0
    )


def test_score_streams_lines_and_exits_quietly_on_closed_pipe(model):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "score", model, "-"], env=ENVIRONMENT, text=True, **pipes) as process:
        print(f"1,{NORMAL}", file=process.stdin, flush=True)
        assert process.stdout.readline().startswith("millis,score")
        assert process.stdout.readline().endswith(",0,\n")
        print(f"2,{ANOMALOUS}", file=process.stdin, flush=True)
        assert process.stdout.readline().endswith(",1,\n")
        process.stdout.close()
        print(f"3,{NORMAL}", file=process.stdin, flush=True)
        assert (process.wait(60), process.stderr.read()) == (2, "")


def test_usage_and_input_errors_exit_1(model, tmp_path):
    assert "--treshold" in get_cli_error("score", model, "-", "--treshold", "0.5")
    assert "data" in get_cli_error("score", model).lower()
    assert "scor" in get_cli_error("scor")
    assert "does not exist" in get_cli_error("score", tmp_path / "none.json", "-")
    assert "pressure" in get_cli_error("score", model, "-", input="amps,flow,temp\n1,2,3\n")


def test_windows_of_several_files_have_file_last_row_and_saturation_reason(tmp_path):
    samples = np.random.default_rng(0).normal(0, 1000, (2000, 1)).round()
    tinyforest.train(samples, names=["x"], window=16, hop=16).save(tmp_path / "model.json")
    samples[20] = 32767
    paths = [write_csv(tmp_path / name, samples[:40], ["x"]) for name in ("a.csv", "b.csv")]
    rows = parse_csv(run_cli("score", tmp_path / "model.json", *paths, status=2).stdout)
    expected = [(str(path), last_row) for path in paths for last_row in ("16", "32")]
    assert [(row["file"], row["last_row"]) for row in rows] == expected
    assert "saturated" in rows[1]["reason"] and "--input int32" in rows[1]["reason"]
