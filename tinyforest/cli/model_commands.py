"""Commands that create, change, describe or export a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tinyforest.cli.arguments import (
    DataPaths,
    JsonFlag,
    ModelPath,
    OptionValues,
    add_options,
    load_with_defaults,
)
from tinyforest.cli.output import Line, print_result
from tinyforest.common.errors import TinyforestError
from tinyforest.common.units import quote_path
from tinyforest.model.option_table import (
    DIALECT_OPTIONS,
    EXPORT_OPTIONS,
    IMPORT_OPTIONS,
    READ_OPTIONS,
    RETRAIN_OPTIONS,
    TRAIN_OPTIONS,
)

if TYPE_CHECKING:
    from tinyforest.model.schema import Model

OutputModelPath = Annotated[Path, typer.Option("-o", "--output", help="The model file to write.")]
ExpiryAge = Annotated[
    str | None,
    typer.Option(metavar="AGE", help="Drop categories that have had no rows for this long: 30d, 12h."),
]


@add_options(*TRAIN_OPTIONS)
def run_train(
    data: DataPaths, output: OutputModelPath, options: OptionValues, as_json: JsonFlag = False
) -> None:
    """Fit a detector to a log within the budget, and set its threshold. Labels are optional."""
    from tinyforest.model.file import check_model_destination

    check_model_destination(output)
    _save_and_summarize(_train_with_defaults(data, options), output, as_json)


@add_options(*RETRAIN_OPTIONS)
def run_select(
    model: ModelPath,
    data: DataPaths,
    output: OutputModelPath,
    options: OptionValues,
    as_json: JsonFlag = False,
) -> None:
    """Apply new labels or a new budget to a saved model, without growing new trees."""
    from tinyforest.model.file import check_model_destination

    check_model_destination(output)
    detector, options = load_with_defaults(model, options, RETRAIN_OPTIONS)
    _save_and_summarize(detector.select(data, **options).model, output, as_json)


@add_options(*IMPORT_OPTIONS)
def run_import(
    source: Annotated[Path, typer.Argument(help="The directory of a saved linkedin/isolation-forest model.")],
    output: OutputModelPath,
    options: OptionValues,
    as_json: JsonFlag = False,
) -> None:
    """Import a forest that was trained on Spark."""
    from tinyforest.api import from_spark

    _save_and_summarize(from_spark(source, **options).model, output, as_json)


def run_info(model: ModelPath, as_json: JsonFlag = False) -> None:
    """Describe a model: its columns, size, threshold, metrics and row counts."""
    from tinyforest.cli.formatting import format_summary
    from tinyforest.model.file import load_model
    from tinyforest.model.summary import summarize_model

    summary = summarize_model(load_model(model))
    print_result(summary, [str(model), *format_summary(summary, verbose=True)], as_json)


@add_options(*RETRAIN_OPTIONS)
def run_update(
    model: ModelPath,
    data: DataPaths,
    options: OptionValues,
    skip_alarms: Annotated[
        bool, typer.Option("--skip-alarms", help="Exclude unlabelled rows that alarm.")
    ] = False,
    expire: ExpiryAge = None,
    as_json: JsonFlag = False,
) -> None:
    """Add rows to a model in place, then train again and reset the threshold and the valid ranges."""
    from tinyforest.cli.formatting import format_summary
    from tinyforest.model.summary import summarize_model
    from tinyforest.training.fleet import update_model_file

    updated, result, dropped = update_model_file(model, data, options, skip_alarms, expire)
    summary = summarize_model(updated)
    added, skipped = result.added_row_count, result.skipped_row_count
    cause = " as alarms or invalid input" * skip_alarms
    lines = [f"Updated {model}: {added:,} learnt, {skipped:,} left out{cause}", *format_summary(summary)]
    lines += [f"Dropped {name}" for name in dropped]
    print_result({"learnt": added, "left_out": skipped, "dropped": dropped, "model": summary}, lines, as_json)


@add_options(*READ_OPTIONS)
def run_learn(
    model: ModelPath,
    output: OutputModelPath,
    options: OptionValues,
    data: Annotated[list[Path] | None, typer.Argument(help="Healthy logs of one unit in one state.")] = None,
    profile: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Start from this profile, as read from a unit's storage."),
    ] = None,
    save_profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the bytes for a unit's storage.")
    ] = None,
    start_over: Annotated[
        bool, typer.Option("--start-over", help="Discard the states learnt so far.")
    ] = False,
    category_name: Annotated[
        str | None, typer.Option("--for", metavar="VALUE", help="Start from this category's detector.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Learn one unit's baseline from its log, bit for bit as the device does, or read its profile."""
    from tinyforest.cli.formatting import format_summary
    from tinyforest.model.file import check_model_destination, save_model
    from tinyforest.model.summary import summarize_model
    from tinyforest.training.commissioning import read_profile_file, write_profile_file

    if not (data or profile):
        raise TinyforestError("learn needs a log or a profile: give DATA, or --profile FILE")
    check_model_destination(output)
    detector, options = load_with_defaults(model, options, READ_OPTIONS)
    if category_name is not None:
        detector = detector.for_category(category_name)
    if profile:
        detector = detector.with_profile(read_profile_file(profile))
    if data:
        detector = detector.learn(data, start_over=start_over, **options)
    if save_profile:
        write_profile_file(save_profile, detector.profile)
    save_model(detector.model, output)
    summary = summarize_model(detector.model)
    heading = f"Saved {output}" + (f" and {save_profile}" if save_profile else "")
    print_result(summary, [heading, *format_summary(summary)], as_json)


def run_categories(
    model: ModelPath,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="VALUE", help="Drop this category. Repeatable.")
    ] = None,
    expire: ExpiryAge = None,
    as_json: JsonFlag = False,
) -> None:
    """List a model's categories, drop some, or expire them by age."""
    from tinyforest.cli.formatting import format_category_table
    from tinyforest.model.summary import summarize_model
    from tinyforest.training.fleet import prune_model_file

    pruned, dropped = prune_model_file(model, drop or [], expire)
    detectors = summarize_model(pruned).detectors
    lines = [*format_category_table(detectors), *(f"Dropped {name}" for name in dropped)]
    print_result({"categories": detectors, "dropped": dropped}, lines, as_json)


@add_options(*TRAIN_OPTIONS)
def run_export(
    source: Annotated[list[Path], typer.Argument(metavar="MODEL|DATA", help="A model, or logs to train on.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The directory to write (for ONNX or a blob, the file).")
    ],
    options: OptionValues,
    category_name: Annotated[
        str | None, typer.Option("--for", metavar="VALUE", help="Export this category.")
    ] = None,
    all_categories: Annotated[
        bool, typer.Option("--all", help="Export every category to its own subdirectory.")
    ] = False,
    output_format: Annotated[
        Literal["c", "onnx", "blob"],
        typer.Option("--format", help="A C project, an ONNX file, or parameters for --loadable firmware."),
    ] = "c",
    as_json: JsonFlag = False,
) -> None:
    """Write C and a PlatformIO project, and verify the C against Python. Given a log, train first."""
    from tinyforest.cli.formatting import format_export, format_summary
    from tinyforest.export.exporter import check_destination, export_categories, export_model
    from tinyforest.model.summary import summarize_model

    if all_categories and (category_name is not None or output_format == "onnx"):
        raise TinyforestError("--all conflicts with --for and --format onnx: drop one of them")
    if output_format == "c" and not all_categories:
        check_destination(output, options.get("name"))
    model, logs, dialect = _load_or_train(source, options)
    if category_name is not None:
        model = model.for_category(category_name)
    summary = summarize_model(model)
    if output_format == "blob":
        from tinyforest.export.blob import export_blob, export_category_blobs

        blobs = export_category_blobs(model, output) if all_categories else [export_blob(model, output)]
        written = [
            f"Wrote {blob.file}: {blob.blob_bytes:,} B of {blob.max_blob_bytes:,}, "
            f"for pipeline {blob.pipeline_hash}"
            for blob in blobs
        ]
        print_result({"model": summary, "blobs": blobs}, [*written, *format_summary(summary)], as_json)
    elif all_categories:
        exports = list(export_categories(model, output))
        lines: list[Line] = [f"Exported {len(exports):,} detectors to {output}:"]
        for name, export in zip(model.category_names, exports, strict=True):
            lines.append(f"    {name}: {export.folder}")
        for detector in summary.detectors:
            if detector.untrained_reason:
                lines.append(f"    {detector.category}: left out, {detector.untrained_reason}")
        lines += ["The last:", *format_export(exports[-1])]
        print_result({"model": summary, "exports": exports}, lines, as_json)
    elif output_format == "onnx":
        from tinyforest.interop.onnx import export_onnx

        export_onnx(model, output)
        print_result(
            {"model": summary, "file": output}, [f"Wrote {output}", *format_summary(summary)], as_json
        )
    else:
        export = export_model(model, output, logs, **dialect)
        heading = f"Exported {export.name} to {output}" + (f" for {export.board}" if export.board else "")
        lines = [heading, *format_summary(summary), *format_export(export)]
        print_result({"model": summary, "export": export}, lines, as_json)


def _load_or_train(source: list[Path], options: OptionValues) -> tuple[Model, list[Path], OptionValues]:
    """The model to export and, if it was trained just now, its logs and their dialect options."""
    from tinyforest.export.exporter import prepare_export
    from tinyforest.model.file import is_model_file
    from tinyforest.model.options import read_config_defaults

    if not any(is_model_file(path) or is_model_file(path / "model.json") for path in source):
        merged = read_config_defaults() | options
        dialect = {name: value for name, value in merged.items() if name in DIALECT_OPTIONS}
        return _train_with_defaults(source, options), source, dialect
    if len(source) > 1:
        raise TinyforestError(
            "export takes one model or some logs, not both: select applies a log to a model"
        )
    detector, options = load_with_defaults(source[0], options, EXPORT_OPTIONS)
    return prepare_export(detector.model, options), [], {}


def _train_with_defaults(data: list[Path], options: OptionValues) -> Model:
    from tinyforest.model.options import Options, read_config_defaults
    from tinyforest.training.fit import train_model

    return train_model(data, Options().override(read_config_defaults()).override(options))


def _save_and_summarize(model: Model, output: Path, as_json: bool) -> None:
    from tinyforest.cli.formatting import format_summary
    from tinyforest.model.file import save_model
    from tinyforest.model.summary import summarize_model

    summary = summarize_model(model)
    save_model(model, output)
    flags = ("" if summary.board else " --board uno") + (" --all" if summary.category_columns else "")
    next_command = f"tinyforest export {quote_path(output)}{flags} -o detector"
    if model.trained_categories[0].schema.capacity:
        target = "--all -o blobs" if summary.category_columns else "-o model.bin"
        next_command = f"tinyforest export {quote_path(output)} --format blob {target}"
    print_result(summary, [f"Saved {output}", *format_summary(summary), ("Next", next_command)], as_json)
