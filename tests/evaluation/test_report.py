import html
import re
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import IsolationForest

import tinyforest
from tests.support import ROOT, get_cli_error, run_cli
from tinyforest.common.errors import TinyforestError
from tinyforest.evaluation.charts import Axis
from tinyforest.evaluation.plots import ClassScores
from tinyforest.evaluation.report import render_report, write_report
from tinyforest.evaluation.score_map import (
    GRID_WIDTH,
    SHADE_COUNT,
    FeatureProfile,
    compute_feature_importances,
    plot_score_map,
)
from tinyforest.evaluation.spectra import compare_spectra
from tinyforest.evaluation.timeline import ScoreTimeline
from tinyforest.inference.predictor import predict_categories
from tinyforest.model.metrics import ScoreDistribution

SPECIAL_NAMES = ["<script>alert(1)</script>", 'a"b & {{ c }}', "temp (°C)"]


def generate_log(seed, row_count=1500, names=SPECIAL_NAMES):
    """Faults show in the last column alone."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, len(names))), columns=names)
    fault = rng.random(row_count) < 0.05
    frame[names[-1]] += 4 * fault
    return frame.assign(fault=fault.astype(int))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.paths, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.paths += [value for name, value in attributes if name == "d"]

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())

    def get_text_after(self, phrase):
        return next(following for text, following in pairwise(self.texts) if phrase in text)


def create_report(detector, directory, data=None, **options):
    predictions = None if data is None else predict_categories(detector.model, data)
    write_report(detector.model, directory / "report.html", "motor", predictions, **options)
    text = (directory / "report.html").read_text("utf-8")
    assert all(re.fullmatch(r"[MLHVhvz\d. -]+", path) for path in Page(text).paths)
    assert not re.search(r"\b(nan|None|inf)\b", text)
    return text


@pytest.fixture(scope="module")
def detector():
    return tinyforest.train(generate_log(0), label="fault", board="uno", flash="2KB")


def test_labelled_model_has_every_documented_section_without_reservoir(detector, tmp_path):
    text = create_report(detector, tmp_path)
    assert text == render_report(detector.model.to_shareable(), "motor")
    documented = re.findall(
        r"^\| ([A-Z][\w ]+) \|.*\|.*\|$", (ROOT / "docs/quality.md").read_text("utf-8"), re.M
    )
    assert set(documented) - set(Page(text).texts) == {
        "Section",
        "Score over time",
        "On your log",
        "Spectrum",
    }


def test_names_are_escaped_and_no_resource_is_fetched(detector, tmp_path):
    text = create_report(detector, tmp_path, generate_log(1))
    assert all(name in html.unescape(text) for name in SPECIAL_NAMES)
    assert not Page(text).tags & {"script", "img", "iframe"} and not re.search(r"//|url\(|@import", text)


def test_log_adds_its_metrics_deterministically(detector, tmp_path):
    frame = generate_log(1)
    text = create_report(detector, tmp_path, frame)
    texts, recall = Page(text).texts, detector.predict(frame)[frame.fault == 1].mean()
    assert texts[texts.index("Faults detected") + 1] == f"{100 * recall:.3g}%"
    assert text == create_report(detector, tmp_path, frame)
    assert "Not held out" not in text and "Not held out" in create_report(detector, tmp_path, generate_log(0))


def test_top_figures_describe_the_log(detector, tmp_path):
    frame = generate_log(1)
    frame[SPECIAL_NAMES[0]] += 30
    assert Page(create_report(detector, tmp_path, frame)).get_text_after("False alarms") == "100%"


def test_timeline_keeps_extremes_and_labels_across_batches(detector):
    frame = generate_log(1, 5000).assign(fault=0)
    frame.loc[3000:3499, "fault"], frame.loc[4001, SPECIAL_NAMES[0]] = 1, np.nan
    (predictions,), timeline = predict_categories(detector.model, frame), ScoreTimeline()
    for indices in np.array_split(np.arange(5000), 7):
        timeline.add_predictions(predictions.take(indices))
    buckets = np.ma.masked_equal(detector.raw(frame), 65535).reshape(-1, 8)
    assert np.array_equal(timeline.minima[:625], buckets.min(axis=1))
    assert np.array_equal(timeline.maxima[:625], buckets.max(axis=1))

    chart = timeline.plot_scores(detector.integer_model.threshold, rate=100)
    paths = {mark.label: mark.path for mark in chart.marks}
    left, right = map(float, re.match(r"M(\S+) .+?H(.+?)V", paths["labelled faults"]).groups())
    assert (left, right) == pytest.approx(chart.project_x([30, 35]), abs=2)  # seconds
    assert float(paths["invalid input"][1:].split()[0]) == pytest.approx(chart.project_x(40), abs=2)


def test_spectra_show_noise_density_and_new_tone(tmp_path):
    rng, times = np.random.default_rng(0), np.arange(25_600) / 1000
    healthy = rng.normal(size=(len(times), 2)) + 3 * np.sin(2 * np.pi * 50 * times)[:, None]
    detector, faulty = tinyforest.train(healthy, window=128, rate=1000), healthy[::-1].copy()
    faulty[:, 1] += 2 * np.sin(2 * np.pi * 310 * times)
    alarms = np.vstack(
        [each.features.values[each.anomaly] for each in predict_categories(detector.model, faulty)]
    )
    changed, _ = compare_spectra(detector.category_model.schema, alarms, 1000)
    low, high = changed.edges[:, (changed.alarms[0] - changed.healthy[0]).argmax()]
    assert changed.signal_name == "x1" and low < 310 < high
    assert changed.healthy[0, -1] == pytest.approx(
        10 * np.log10(1 / 500), abs=1.5
    )  # unit variance over 500 Hz
    assert "alarms in your log" in create_report(detector, tmp_path, faulty)


def test_decoded_prototypes_lie_on_the_states():
    rng, states = np.random.default_rng(0), np.array([[10, 500, 1], [20, 900, 1], [20, 500, 3]])
    rows = states[rng.integers(3, size=600)] + rng.normal(size=(600, 3)) * [0.2, 8, 0.04]
    prototypes = FeatureProfile.from_integer_model(tinyforest.train(rows).integer_model).prototypes
    deviations = abs((prototypes[:, None] - states) / [0.2, 8, 0.04]).max(axis=2)
    assert deviations.min(axis=1).max() < 4 and len(set(deviations.argmin(axis=1))) == 3


def test_attribution_ranks_the_faulty_column_first(detector, tmp_path):
    frame = generate_log(1).drop(columns="fault")
    frame.loc[::3, SPECIAL_NAMES[1]] = 1e6
    assert (
        Page(create_report(detector, tmp_path, frame)).get_text_after("largest contributor")
        == SPECIAL_NAMES[1]
    )


def test_importance_is_highest_for_the_fault_column(detector):
    profile = FeatureProfile.from_integer_model(detector.integer_model)
    for importances in (compute_feature_importances(detector.forest), profile.importances):
        assert importances.argmax() == 2 and importances.sum() == pytest.approx(1)


@pytest.mark.parametrize("options", [{}, {"trees": 10, "select": "none"}], ids=["prototypes", "trees"])
def test_score_map_matches_predictions(options):
    frame = generate_log(0, names=["a", "b"]).drop(columns="fault")
    detector = tinyforest.train(frame, **options)
    profile = FeatureProfile.from_integer_model(detector.integer_model)
    chart = plot_score_map(detector.integer_model, ("b", "a"), None, profile).chart
    xs, ys = (np.linspace(axis.low, axis.high, 5001) for axis in (chart.x_axis, chart.y_axis))
    half_cell_width = (chart.right - chart.LEFT) / GRID_WIDTH / 2
    matches = []
    for mark in (mark for mark in chart.marks if "shade" in mark.style):
        left, low, _, high = np.array(re.findall(r"M(\S+) (.+?)H(.+?)V(.+?)H.+?z", mark.path), float).T
        b = np.interp(left + half_cell_width, chart.project_x(xs), xs)
        a = np.interp(-(low + high) / 2, -chart.project_y(ys), ys)
        is_alarm = int(mark.style[-1]) >= SHADE_COUNT
        matches += list(detector.predict(pd.DataFrame({"a": a, "b": b})) == is_alarm)
    assert len(matches) > 100 and np.mean(matches) > 0.97  # pixels are rounded


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (generate_log(0), {"kind": "extended"}),
        (generate_log(0), {"kind": "pairwise"}),
        (generate_log(0, 4000, ["a", "b"]), {"window": 20}),
        (generate_log(0, names=["a"]), {}),
        (generate_log(0, 3), {}),
        (generate_log(0, 50).assign(**dict.fromkeys(SPECIAL_NAMES, 7.0)), {}),
        (generate_log(0).assign(**{SPECIAL_NAMES[0]: lambda frame: frame[SPECIAL_NAMES[0]] * 1e36}), {}),
    ],
)
@pytest.mark.parametrize("trees", [None, 10])
def test_unlabelled_models_of_every_kind_render(tmp_path, frame, options, trees):
    frame = frame.drop(columns="fault")
    detector = tinyforest.train(frame, trees=trees, **options)
    assert "Scores and the threshold" in create_report(detector, tmp_path)
    assert "On your log" in create_report(detector, tmp_path, frame)


def test_imported_model_reports_no_quality(tmp_path):
    fitted = IsolationForest(n_estimators=10, random_state=0).fit(generate_log(0)[SPECIAL_NAMES])
    text = create_report(tinyforest.from_sklearn(fitted), tmp_path)
    assert "On your log" in create_report(
        tinyforest.from_sklearn(fitted), tmp_path, generate_log(1)[SPECIAL_NAMES]
    )
    assert "has not been measured" in text and "Score map" in text and "False alarms" not in text


def test_fleet_renders_table_or_single_category(tmp_path):
    frame = generate_log(0).assign(device=np.resize(["<p>", "q"], 1500))
    fleet = tinyforest.train(frame, category="device", label="fault", trees=10, select="none")
    table = create_report(fleet, tmp_path, frame)
    assert table.count("&lt;p&gt;") == 2 and "Score map" not in table
    category_page = create_report(fleet, tmp_path, frame, category="q")
    assert "750 rows" in category_page and "Score map" in category_page


def test_axis_ticks_are_round_numbers():
    assert Axis("", 0.33, 0.81).ticks == pytest.approx([0.4, 0.5, 0.6, 0.7, 0.8])
    assert Axis("", 0, 2, min_step=1).ticks == [0, 1, 2]


def test_operating_points_follow_from_distributions():
    normals, faults = (
        ScoreDistribution.from_scores(np.arange(10_000) + start, np.ones(10_000)) for start in (0, 5000)
    )
    point = ClassScores(normals, faults).list_operating_points()[-1]
    assert (point.threshold * 65535, point.false_alarm_rate, point.recall) == pytest.approx(
        (9000, 0.1, 0.6), 0.01
    )


def test_unrelated_file_is_not_overwritten(detector, tmp_path):
    (tmp_path / "report.html").write_text("<p>my notes</p>")
    with pytest.raises(TinyforestError, match="not a tinyforest report"):
        create_report(detector, tmp_path)


def test_report_command_accepts_map_columns(detector, tmp_path):
    detector.save(tmp_path / "motor.json")
    arguments = ["report", tmp_path / "motor.json", "-o", tmp_path / "out.html", "--map", SPECIAL_NAMES[2]]
    run_cli(*arguments, SPECIAL_NAMES[0])
    page = (tmp_path / "out.html").read_text("utf-8")
    assert page == create_report(detector, tmp_path, map_columns=(SPECIAL_NAMES[2], SPECIAL_NAMES[0]))
    assert page != create_report(detector, tmp_path, map_columns=(SPECIAL_NAMES[0], SPECIAL_NAMES[2]))
    assert "two different columns" in get_cli_error(*arguments, "rpm")
