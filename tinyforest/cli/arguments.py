"""Arguments that commands share, and Typer parameters generated from the option table."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_origin

import typer

from tinyforest.model.option_table import OPTION_TYPES, OPTIONS

if TYPE_CHECKING:
    from tinyforest.detector import Detector

type OptionValues = dict[str, Any]  # only the options that the user gave
type Command = Callable[..., None]

DataPaths = Annotated[
    list[Path],
    typer.Argument(
        help="Logs or directories of them (CSV, JSON, WAV, MATLAB and more); - is standard input."
    ),
]
ModelPath = Annotated[
    Path, typer.Argument(help="A model file; commands that only read it also take an export.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the summary.")]


def add_options(*names: str) -> Callable[[Command], Command]:
    """Add the options `names` to a command, which receives their values as its `options` parameter."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in names}
            options = {name: value for name, value in values.items() if value not in (None, [])}
            command(**arguments, options=options)

        declared = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in declared if parameter.name != "options"]
        parameters += [_create_parameter(name) for name in OPTIONS if name in names]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate


def _create_parameter(name: str) -> inspect.Parameter:
    """Typer parses flags and plain numbers. `Options` converts everything else from text."""
    option, value_type = OPTIONS[name], OPTION_TYPES[name]
    parsed_type: Any = next((each for each in (bool, int, float) if value_type in (each, each | None)), str)
    help_text = option.help
    if get_origin(value_type) is tuple and not option.is_comma_list:
        parsed_type, help_text = list[str], f"{help_text} Repeatable."
    info = typer.Option(metavar=option.metavar, help=help_text, rich_help_panel=option.panel)
    annotation = Annotated[parsed_type | None, info]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def load_with_defaults(
    path: Path, options: OptionValues, accepted: Collection[str], with_reservoirs: bool = True
) -> tuple[Detector, OptionValues]:
    """The detector saved at `path`, and `options` over the `accepted` defaults of tinyforest.toml."""
    from tinyforest.detector import Detector
    from tinyforest.model.file import load_model
    from tinyforest.model.options import read_config_defaults

    model = load_model(path, with_reservoirs)
    defaults = read_config_defaults(model.options)
    return Detector(model), {name: value for name, value in defaults.items() if name in accepted} | options
