"""The command table, and the mapping of errors to messages and exit statuses."""

import atexit
import gc
import os
import sys
import warnings
from typing import Annotated, Any, override

import typer
from typer.core import TyperCommand

from tinyforest.cli import board_commands, data_commands, model_commands
from tinyforest.cli.arguments import Command
from tinyforest.cli.terminal import ProgressBars
from tinyforest.common import progress
from tinyforest.common.errors import TinyforestError
from tinyforest.common.version import __version__

COMMANDS_BY_PANEL: dict[str, dict[str, Command]] = {
    "Create a detector": {
        "export": model_commands.run_export,
        "train": model_commands.run_train,
        "select": model_commands.run_select,
        "import": model_commands.run_import,
    },
    "Score and evaluate": {
        "score": data_commands.run_score,
        "evaluate": data_commands.run_evaluate,
        "report": data_commands.run_report,
        "info": model_commands.run_info,
    },
    "Boards": {
        "verify": board_commands.run_verify,
        "build": board_commands.run_build,
        "flash": board_commands.run_flash,
        "record": board_commands.run_record,
        "boards": board_commands.run_boards,
        "doctor": board_commands.run_doctor,
    },
    "Fleets": {
        "update": model_commands.run_update,
        "learn": model_commands.run_learn,
        "drift": data_commands.run_drift,
        "categories": model_commands.run_categories,
    },
}


class _Command(TyperCommand):
    """Omits "<bool>" from the help of flags, which take no value."""

    @override
    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for panel, commands in COMMANDS_BY_PANEL.items():
    for name, command in commands.items():
        app.command(name, cls=_Command, rich_help_panel=panel)(command)


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"tinyforest {__version__}")
        raise typer.Exit


@app.callback(epilog="Start with: tinyforest export healthy.csv --board uno --flash 2KB -o motor")
def _accept_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn a sensor log into a verified anomaly detector in C for a microcontroller."""


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return f"warning: {' '.join(str(message).split())}\n"


def main() -> None:
    """Run a command. Every error exits 1, usage errors too, because 2 means that anomalies were found."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are small, and threads start slowly
    atexit.register(gc.freeze)  # collecting every module at exit takes a tenth of a short command
    warnings.formatwarning = _format_warning
    try:
        with progress.use_display(ProgressBars()):
            sys.exit(app(sys.argv[1:] or ["--help"], prog_name="tinyforest", standalone_mode=False))
    except TinyforestError as error:
        message = str(error)
    except typer.TyperException as error:
        message = f"{error.format_message().rstrip('.')}; see --help"
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        message = f"{prefix}{error.strerror or error}; check the path, its permissions and the free space"
    except MemoryError:
        message = "out of memory: use fewer trees, columns or categories"
    typer.echo(f"error: {' '.join(message.splitlines())}", err=True)
    sys.exit(1)
