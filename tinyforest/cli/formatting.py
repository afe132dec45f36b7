"""The text form of each command's result. Commands import this module late, because it loads NumPy."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from tinyforest.cli.output import Line, format_table
from tinyforest.common.units import format_count, format_event_rate, format_percent, quote_path
from tinyforest.data.names import format_names
from tinyforest.model.summary import CategorySummary, ModelSummary

if TYPE_CHECKING:
    from tinyforest.device.platformio import Firmware
    from tinyforest.device.recorder import Recording
    from tinyforest.evaluation.drift import Drift
    from tinyforest.evaluation.metrics import Evaluation
    from tinyforest.export.exporter import Export
    from tinyforest.verification.comparison import TimingSummary, Verification

MAX_CATEGORIES_SHOWN = 12
FREQUENT_ALARMS_PER_SECOND = 1 / 60


def format_summary(summary: ModelSummary, verbose: bool = False) -> Iterator[Line]:
    """`verbose` adds the ids, the reservoir, the hash and every category."""
    yield "Inputs", f"{len(summary.columns)} {summary.input}: {format_names(summary.columns)}"
    if verbose and summary.ids:
        yield "Ids", format_names(summary.ids)
    yield from (("Expression", expression) for expression in summary.expressions)
    if summary.window:
        yield "Windows", f"{summary.window} rows, every {summary.hop}"
    if summary.smooth:
        yield "Smoothing", f"moving averages over {summary.smooth} rows"
    if summary.active:
        yield "Active", f"where {summary.active}"
    if summary.steady:
        yield "Steady", f"alarms when {summary.steady.replace('/', ' of the last ')} verdicts do"
    if summary.category_columns:
        yield from _format_categories(summary, verbose)
    else:
        yield from _format_size(summary, summary.detectors[0])
        yield from _format_quality(summary, summary.detectors[0])
        yield from _format_training(summary, summary.detectors[0], verbose)
    yield from _format_notes(summary.notes)


def _format_notes(notes: Iterable[str]) -> Iterator[Line]:
    return (("Note", note) for note in notes)


def _format_size(summary: ModelSummary, detector: CategorySummary) -> Iterator[Line]:
    method = {None: "imported", "none": "not selected"}.get(detector.select, f"kept by {detector.select}")
    if detector.profile and detector.profile.states:
        method = "scoring" if detector.profile.uses_trees else "not scoring"
    splits = format_count(detector.splits, "split")
    if detector.prototypes:
        weights = format_count(detector.weights, "whitening weight")
        yield "Prototypes", f"{detector.prototypes:,}, with {weights}"
    yield "Trees", f"{detector.trees} {summary.kind}, {method}; {splits}" if detector.trees else "0"
    if profile := detector.profile:
        unit = "windows" if summary.window else "rows"
        learnt = f"{format_count(profile.states, 'state')} from {sum(profile.prototype_rows):,} {unit}"
        drift = f"; tracked by up to {profile.drift:.1f} mean deviations" if profile.drift else ""
        yield "Profile", f"{profile.size} B; {learnt if profile.states else 'learnt on each unit'}{drift}"
    if summary.window:
        yield "Features", format_names(detector.features_used)
    for heading, used, budget in (
        ("Flash", detector.flash, summary.flash_budget),
        ("RAM", detector.ram, summary.ram_budget),
    ):
        if used is not None:
            limit = f" of {budget:,} B" if budget is not None else ""
            if heading.lower() in summary.implied:
                limit += f", the default limit for {summary.board} (set it with --{heading.lower()})"
            yield heading, f"{used:,} B{limit}; estimated"
    if detector.worst_cycles is not None:
        call = "in the push that ends a window" if summary.window else "per call"
        yield "Cycles", f"at most {detector.worst_cycles:,} {call} ({summary.cycles_are})"


def _format_quality(summary: ModelSummary, detector: CategorySummary) -> Iterator[Line]:
    unit = "windows" if summary.window else "rows"
    yield "Threshold", f"{detector.threshold:.4f} (raw {detector.threshold_raw})"
    if detector.false_alarms is not None:
        text = f"{format_percent(detector.false_alarms)} of held-out normal {unit}"
        if alarms_per_second := detector.false_alarms * (summary.verdicts_per_second or 0):
            text = f"{format_event_rate(alarms_per_second)}: {text}"
        if detector.worst_block is not None:
            text += f"; {format_percent(detector.worst_block)} in the worst block"
        if alarms_per_second > FREQUENT_ALARMS_PER_SECOND and not summary.steady:
            text += "; for fewer, give --steady 3/5 or a lower --false-alarms"
        yield "False alarms", text
    if detector.detection is not None:
        recall = f"{format_percent(detector.detection)} of {detector.faults:,} held-out fault {unit}"
        precision = f"average precision {detector.average_precision:.3f} on the labelled {unit}"
        yield "Detection", f"{recall}; {precision}"


def _format_training(summary: ModelSummary, detector: CategorySummary, verbose: bool) -> Iterator[Line]:
    if detector.rows_seen is not None:
        text = f"{detector.rows_seen:,} {'windows' if summary.window else 'rows'}"
        if detector.rows_idle:
            text += f", {detector.rows_idle:,} more idle"
        if detector.rows_left_out:
            text += f", {detector.rows_left_out:,} more left out"
        if verbose:
            text += (
                f"; {detector.rows_kept:,} kept; acceptance probability {format_percent(detector.acceptance)}"
            )
        yield "Trained on", text
    if verbose:
        yield "Hash", str(detector.hash)
    yield from _format_notes(detector.notes)


def _format_categories(summary: ModelSummary, verbose: bool) -> Iterator[Line]:
    detectors = summary.detectors
    yield "Categories", f"{len(detectors):,} of {', '.join(summary.category_columns)}"
    shown = detectors if verbose else detectors[:MAX_CATEGORIES_SHOWN]
    yield from (f"    {line}" for line in format_category_table(shown))
    if len(shown) < len(detectors):
        yield f"    and {len(detectors) - len(shown):,} more: tinyforest categories lists them"
    if untrained := [detector.category for detector in detectors if detector.untrained_reason]:
        yield "Note", f"No detector yet, so their rows count as anomalies: {format_names(untrained)}."
    if with_notes := [detector for detector in detectors if detector.notes]:
        first, *others = with_notes
        suffix = f" ({len(others):,} more have notes: see info --json)" if others else ""
        yield "Note", f"{first.category}: {' '.join(first.notes)}{suffix}"


def format_category_table(detectors: Iterable[CategorySummary]) -> list[str]:
    headings = (
        "category",
        "rows seen",
        "acceptance",
        "prototypes",
        "trees",
        "threshold",
        "false alarms",
        "last seen",
        "",
    )
    rows = (
        (
            detector.category,
            detector.rows_seen,
            format_percent(detector.acceptance),
            detector.prototypes,
            detector.trees,
            _format_decimal(detector.threshold, 4),
            format_percent(detector.false_alarms),
            _format_time(detector.last_seen),
            detector.untrained_reason,
        )
        for detector in detectors
    )
    return format_table(headings, rows)


def _format_decimal(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _format_time(timestamp: int | None) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M UTC") if timestamp else "-"


def format_evaluation(evaluation: Evaluation, unit: str) -> Iterator[Line]:
    """`unit` is "rows" or "windows"."""
    warning = ", TRAINING DATA AMONG THEM" if evaluation.held_out is False else ""
    yield f"{evaluation.rows:,} {unit}{warning}"
    labelled = f"{evaluation.faults:,} faults, {evaluation.normals:,} normal"
    yield "Labels", f"{labelled}, {evaluation.unlabelled:,} unlabelled"
    if evaluation.threshold is not None:
        yield "Threshold", f"{evaluation.threshold:.4f}"
    if evaluation.detection is not None:
        yield "Detection", f"{format_percent(evaluation.detection)} of the faults"
    if evaluation.false_alarms is not None:
        alarm_rate = format_percent(evaluation.false_alarms)
        if evaluation.faults or evaluation.normals:
            yield "False alarms", f"{alarm_rate} of the normal {unit}"
        else:
            yield "Alarms", f"{alarm_rate} of the {unit}"
    if evaluation.auroc is not None:
        yield "Ranking", f"average precision {evaluation.average_precision:.3f}, AUROC {evaluation.auroc:.3f}"
    if evaluation.broken:
        yield "Invalid", f"{evaluation.broken:,} failed the range check or had an unusable cell"
    if evaluation.categories:
        headings = ("category", unit, "faults", "detection", "false alarms", "average precision", "AUROC", "")
        rows = (
            (
                category.category,
                category.rows,
                category.faults,
                format_percent(category.detection),
                format_percent(category.false_alarms),
                _format_decimal(category.average_precision, 3),
                _format_decimal(category.auroc, 3),
                "not held out" if category.held_out is False else "",
            )
            for category in evaluation.categories
        )
        yield from (f"    {line}" for line in format_table(headings, rows))
    yield from _format_notes(evaluation.notes)


def format_drift(results: Iterable[Drift]) -> list[str]:
    rows = (
        (
            drift.category or "all",
            f"{drift.rows} ({drift.idle_rows} more idle)" if drift.idle_rows else drift.rows,
            drift.broken_rows,
            drift.verdict,
            f"{format_percent(drift.high_share)} (expected {format_percent(drift.expected_share)})",
            ", ".join(f"{shift.column} {shift.direction}" for shift in drift.columns),
        )
        for drift in results
    )
    return format_table(("category", "rows", "invalid", "verdict", "high scores", "columns"), rows)


def format_export(export: Export) -> Iterator[Line]:
    if export.linked_flash is not None:
        yield "Linked", f"{export.linked_flash:,} B of flash"
    yield "Verified", _format_coverage(export.verification) if export.verification else "no"
    yield from _format_notes(export.notes)
    yield "Next:"
    yield from (f"  {step}" for step in export.next_steps)


def format_verification(verification: Verification) -> Iterator[Line]:
    yield f"The C matches model {verification.model_hash}."
    yield "Verified", _format_coverage(verification)
    yield "Functions", ", ".join(verification.functions)
    if verification.cycles:
        method = "exact" if verification.cycles_are_exact else "modelled, with no wait states"
        yield "Cycles", f"{_format_timings(verification.cycles)} ({method})"
        yield "Stack", ", ".join(f"{function} {size:,} B" for function, size in verification.stack.items())
        yield "Flash", f"{verification.linked_flash:,} B, as linked"
    if verification.microseconds:
        yield "Microseconds", f"{_format_timings(verification.microseconds)} (by the board's clock)"
    if verification.repeated_frames:
        yield "Serial line", f"{verification.repeated_frames:,} corrupt or lost frames were retransmitted"
    yield from _format_notes(verification.notes)


def _format_coverage(verification: Verification) -> str:
    data_rows = f"{verification.data_rows:,} of your rows and " if verification.data_rows else ""
    return f"bit for bit {verification.where}: {data_rows}{verification.built_rows:,} test vectors"


def _format_timings(timings: dict[str, TimingSummary]) -> str:
    return "; ".join(
        f"{function} {timing.mean:,.0f} on average, {timing.most:,} at most"
        for function, timing in timings.items()
    )


def format_firmware(firmware: Firmware, directory: Path, port: str | None) -> Iterator[Line]:
    yield f"{'Uploaded' if firmware.uploaded else 'Built'} [env:{firmware.environment}] for {firmware.board}."
    for heading, usage in (("Flash", firmware.flash), ("Static RAM", firmware.ram)):
        if usage:
            yield heading, f"{usage.used:,} B of {usage.limit:,} ({usage.used / usage.limit:.0%})"
    if firmware.image:
        yield "Image", str(firmware.image)
    if firmware.uploaded and firmware.environment in ("harness", "baremetal"):
        yield f"Next: tinyforest verify {quote_path(directory)} --on {port or 'PORT'}"


def format_recording(recording: Recording) -> Iterator[Line]:
    suffix = " The board was unplugged." if recording.unplugged else ""
    yield f"Saved {recording.path}: {_format_recording_counts(recording)}.{suffix}"
    yield "Columns", ", ".join(recording.columns)
    yield from (("Left out", example) for example in recording.examples)
    log = quote_path(recording.path)
    yield f"Next: tinyforest export {log} --label {recording.label} --board BOARD -o DIR"


def format_recording_status(recording: Recording) -> str:
    """The live status of `recording`, as Rich markup."""
    marker = "[reverse]FAULT[/] " if recording.marking else ""
    return f"Space starts and ends a fault; q or Ctrl-C stops.\n{marker}{_format_recording_counts(recording)}"


def _format_recording_counts(recording: Recording) -> str:
    rate = f" at {recording.rate:,.1f} per second" if recording.rate else ""
    faults = f"{recording.faults:,} marked as faults"
    return f"{recording.rows:,} rows{rate}, {faults}, {recording.broken:,} malformed lines"
