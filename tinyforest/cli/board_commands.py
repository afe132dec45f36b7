"""Commands that work with toolchains and boards."""

from pathlib import Path
from typing import Annotated

import typer

from tinyforest.cli.arguments import JsonFlag, OptionValues, add_options
from tinyforest.cli.output import format_table, print_lines, print_result
from tinyforest.cli.terminal import open_key_reader, open_status_line
from tinyforest.model.option_table import DIALECT_OPTIONS

ExportDirectory = Annotated[Path, typer.Argument(metavar="DIR", help="A directory that export wrote.")]
BaudRate = Annotated[int | None, typer.Option(min=1, metavar="N", help="The baud rate. Default: 115200.")]
HarnessFlag = Annotated[
    bool, typer.Option("--harness", help="Use the test firmware for verify --on PORT, not your program.")
]
EnvironmentName = Annotated[
    str | None, typer.Option("-e", "--environment", metavar="NAME", help="An environment in platformio.ini.")
]
VerboseFlag = Annotated[bool, typer.Option("-v", "--verbose", help="Show all output of PlatformIO.")]


@add_options(*DIALECT_OPTIONS, "names")
def run_verify(
    directory: ExportDirectory,
    data: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also verify on this log. Repeatable.")
    ] = None,
    on: Annotated[str, typer.Option(metavar="host|emulator|PORT", help="Where the C runs.")] = "host",
    model_path: Annotated[
        Path | None,
        typer.Option("--model", metavar="FILE", help="Compare with this model, not the export's copy."),
    ] = None,
    category: Annotated[
        str | None, typer.Option("--for", metavar="VALUE", help="The category of --model.")
    ] = None,
    board: Annotated[
        str | None, typer.Option(metavar="ID", help="The board to emulate. Default: the export's.")
    ] = None,
    blob: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Load this blob into the C, and verify that.")
    ] = None,
    baud: BaudRate = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="The timeout for a board's response.")
    ] = 10,
    all_rows: Annotated[
        bool, typer.Option("--all-rows", help="Send a board every test vector, however long that takes.")
    ] = False,
    as_json: JsonFlag = False,
    *,
    options: OptionValues,
) -> None:
    """Verify that the exported C returns exactly what Python returns."""
    from tinyforest.cli.formatting import format_verification
    from tinyforest.model.file import load_model
    from tinyforest.verification.verify import verify_export

    if category is not None and not model_path:
        raise typer.BadParameter("--for chooses a category of --model: give that too")
    model = load_model(model_path) if model_path else None
    if model and category is not None:
        model = model.for_category(category)
    verification = verify_export(
        directory,
        data or None,
        on,
        model=model,
        board=board,
        baud=baud,
        timeout=timeout,
        all_rows=all_rows,
        blob=blob,
        **options,
    )
    print_result(verification, format_verification(verification), as_json)


def run_boards(as_json: JsonFlag = False) -> None:
    """List the boards and bare cores that --board takes."""
    from tinyforest.common.boards import CORES, list_boards

    boards = list_boards()
    rows = (
        (board.id, board.name, board.core, f"{board.mhz:g}", f"{board.flash:,}", f"{board.ram:,}")
        for board in boards
    )
    lines = format_table(("id", "board", "core", "MHz", "flash", "RAM"), rows)
    footer = (
        "--board also takes any board of an installed PlatformIO platform, the path of your own board file, "
        f"or a bare core: {', '.join(CORES)}."
    )
    print_result({"boards": boards, "cores": list(CORES)}, [*lines, "", footer], as_json)


def run_doctor(as_json: JsonFlag = False) -> None:
    """Show which tools are installed, and how to install the rest."""
    from tinyforest.device.doctor import check_tools

    tools = check_tools()
    rows = (("ok" if tool.found else "missing", tool.name, tool.needed_for, tool.detail) for tool in tools)
    print_result({"tools": tools}, format_table(("", "tool", "needed for", ""), rows), as_json)


def run_build(
    directory: ExportDirectory,
    harness: HarnessFlag = False,
    environment: EnvironmentName = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Build an export's firmware with PlatformIO."""
    _run_platformio(directory, harness, environment, verbose, as_json)


def run_flash(
    directory: ExportDirectory,
    port: Annotated[
        str | None, typer.Option(metavar="PORT", help="Default: the port that PlatformIO detects.")
    ] = None,
    harness: HarnessFlag = False,
    environment: EnvironmentName = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Build an export's firmware and upload it with PlatformIO."""
    _run_platformio(directory, harness, environment, verbose, as_json, upload=True, port=port)


def _run_platformio(
    directory: Path,
    harness: bool,
    environment: str | None,
    verbose: bool,
    as_json: bool,
    upload: bool = False,
    port: str | None = None,
) -> None:
    from tinyforest.cli.formatting import format_firmware
    from tinyforest.device.platformio import build_firmware
    from tinyforest.verification.manifest import require_manifest

    environment = environment or ("harness" if harness else None)
    echo = (lambda line: print_lines([line], to_stderr=True)) if verbose else None
    firmware = build_firmware(directory, require_manifest(directory).board, environment, upload, port, echo)
    print_result(firmware, format_firmware(firmware, directory, port), as_json)


def run_record(
    port: Annotated[str, typer.Argument(help="A serial port, such as /dev/ttyACM0 or COM3.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The CSV file to create.")],
    baud: BaudRate = None,
    seconds: Annotated[float | None, typer.Option(min=0, metavar="N", help="Stop after N seconds.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N rows.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Save the numbers that a sketch prints, as training data."""
    from tinyforest.cli.formatting import format_recording, format_recording_status
    from tinyforest.common.boards import DEFAULT_BAUD
    from tinyforest.device.recorder import STOP_KEY, record_port

    with open_key_reader(signal_key=STOP_KEY) as read_keys, open_status_line() as set_status:
        recording = record_port(
            port,
            output,
            baud or DEFAULT_BAUD,
            seconds,
            rows,
            read_keys,
            lambda current: set_status(format_recording_status(current)),
        )
    print_result(recording, format_recording(recording), as_json)
    if recording.unplugged and (seconds or rows):  # it ended before the requested length
        raise typer.Exit(1)
