"""Commands that apply a saved model to data: score, evaluate, report and drift."""

import os
import sys
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tinyforest.cli.arguments import (
    DataPaths,
    JsonFlag,
    ModelPath,
    OptionValues,
    add_options,
    load_with_defaults,
)
from tinyforest.cli.output import format_table, print_lines, print_result
from tinyforest.common import progress
from tinyforest.common.units import format_count
from tinyforest.model.option_table import READ_OPTIONS

if TYPE_CHECKING:
    from tinyforest.detector import Detector

EXIT_ANOMALIES_FOUND = 2
EVALUATE_OPTIONS = (*READ_OPTIONS, "threshold")
SCORE_OPTIONS = tuple(name for name in EVALUATE_OPTIONS if name != "label")


@add_options(*SCORE_OPTIONS)
def run_score(
    model: ModelPath,
    data: DataPaths,
    options: OptionValues,
    only_anomalies: Annotated[bool, typer.Option("--only-anomalies", help="Omit normal rows.")] = False,
    echo: Annotated[
        list[str] | None,
        typer.Option("--show", metavar="COL", help="Print this input column too. Repeatable."),
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Name the columns causing each alarm.")] = False,
    classify: Annotated[
        bool, typer.Option("--classify", help="Name the category that fits best, or none.")
    ] = False,
    category: Annotated[
        str | None, typer.Option("--for", metavar="VALUE", help="Score every row as this category.")
    ] = None,
    as_json_lines: Annotated[bool, typer.Option("--jsonl", help="Print JSON Lines instead of CSV.")] = False,
    summary: Annotated[
        bool, typer.Option("--summary", help="End with counts by category, on standard error.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print only the counts, as one JSON object.")
    ] = False,
) -> None:
    """Score a log or a pipe. Exits 2 if there are anomalies."""
    from tinyforest.data.output import CsvWriter, JsonLinesWriter
    from tinyforest.inference.output import write_predictions
    from tinyforest.inference.predictor import BatchPredictor

    explains_counts = summary or as_json or options.get("threshold") is not None
    detector, options = _load_detector(model, options, SCORE_OPTIONS, category, with_reservoirs=False)
    annotations = ["reason", *["explanation"] * explain, *["best_fit"] * classify]
    predictor = BatchPredictor(detector.model, annotations)
    writer = None if as_json else JsonLinesWriter if as_json_lines else CsvWriter
    hide_progress = sys.stdout.isatty() or Path("-") in data
    try:
        with progress.use_display(None) if hide_progress else nullcontext():
            notes = write_predictions(
                predictor, data, options, tuple(echo or ()), writer, sys.stdout.buffer, only_anomalies
            )
    except BrokenPipeError:  # the reader exited: keep Python from flushing into the closed pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    else:
        notes = [*notes, *predictor.counts.list_notes() * explains_counts]
        print_lines((f"note: {note}" for note in notes), to_stderr=True)
        counts = predictor.counts.to_dict()
        if as_json:
            print_result(counts, [], as_json)
        elif summary:
            rows = (
                (name or "all", count["rows"], count["anomalies"])
                for name, count in counts["categories"].items()
            )
            print_lines(format_table(("category", "rows", "anomalies"), rows), to_stderr=True)
        elif sys.stderr.isatty():
            total = format_count(counts["rows"], "window" if detector.options.window else "row")
            print_lines([f"Anomalies: {counts['anomalies']:,} of {total}"], to_stderr=True)
    if predictor.counts.anomalies.total():
        raise typer.Exit(EXIT_ANOMALIES_FOUND)


@add_options(*EVALUATE_OPTIONS)
def run_evaluate(model: ModelPath, data: DataPaths, options: OptionValues, as_json: JsonFlag = False) -> None:
    """Measure false alarms, and with labels detection, on a log that training did not see."""
    from tinyforest.cli.formatting import format_evaluation

    detector, options = _load_detector(model, options, EVALUATE_OPTIONS)
    evaluation = detector.evaluate(data, **options)
    unit = "windows" if detector.options.window else "rows"
    print_result(evaluation, format_evaluation(evaluation, unit), as_json)


@add_options(*EVALUATE_OPTIONS)
def run_report(
    model: ModelPath,
    options: OptionValues,
    data: Annotated[
        list[Path] | None, typer.Argument(help="A log to show beside the training metrics.")
    ] = None,
    output: Annotated[Path, typer.Option("-o", "--output", help="The page to write.")] = Path("report.html"),
    category: Annotated[
        str | None, typer.Option("--for", metavar="VALUE", help="Report on this category only.")
    ] = None,
    map_columns: Annotated[
        tuple[str, str] | None,
        typer.Option(
            "--map", metavar="COL COL", help="The score map's columns. Default: the most important."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one HTML page: detection against flash, scores, column importance and a score map."""
    from tinyforest.evaluation.report import write_report
    from tinyforest.inference.predictor import predict_categories

    detector, options = _load_detector(model, options, EVALUATE_OPTIONS)
    predictions = predict_categories(detector.model, data, given=options) if data else None
    write_report(detector.model, output, model.stem, predictions, category, map_columns or ())
    print_result({"report": output}, [f"Wrote {output}"], as_json)


@add_options(*READ_OPTIONS)
def run_drift(model: ModelPath, data: DataPaths, options: OptionValues, as_json: JsonFlag = False) -> None:
    """Test whether a batch has drifted from the training rows, and in which columns. Exits 2 if so."""
    from tinyforest.cli.formatting import format_drift

    detector, options = load_with_defaults(model, options, READ_OPTIONS)
    results = detector.drift(data, **options)
    print_result({"categories": results}, format_drift(results), as_json)
    if any(drift.verdict in ("moved", "unknown") for drift in results):
        raise typer.Exit(EXIT_ANOMALIES_FOUND)


def _load_detector(
    path: Path,
    options: OptionValues,
    accepted: Collection[str],
    category: str | None = None,
    with_reservoirs: bool = True,
) -> tuple[Detector, OptionValues]:
    """The saved detector with `category` and --threshold applied, and the remaining (read) options."""
    detector, options = load_with_defaults(path, options, accepted, with_reservoirs)
    if category is not None:
        detector = detector.for_category(category)
    if "threshold" in options:
        detector = detector.with_threshold(options.pop("threshold"))
    return detector, options
