"""Training for the firmware of another model: `--compatible-with`."""

from pathlib import Path
from typing import Any

from tinyforest.codegen.budget import Budget
from tinyforest.codegen.layouts.loadable import LOADABLE_LAYOUT, LoadableLayout
from tinyforest.common.capacity import Capacity
from tinyforest.common.errors import TinyforestError
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.model.file import load_model
from tinyforest.model.option_table import OPTIONS, SIGNALS, OptionFields, format_flag
from tinyforest.model.options import Options
from tinyforest.model.schema import Model

LOG_OPTIONS = ("recording", "recording_rows")  # they describe a log, and do not change the C
FIXED_OPTIONS = (
    *(name for name, option in OPTIONS.items() if option.panel == SIGNALS and name not in LOG_OPTIONS),
    "input",
    "flash",
    "ram",
)
INHERITED_OPTIONS = ("board", "name", "rate", "max_cycles", "range", "tolerance")
FOREST_OPTIONS = ("select", "trees", "samples")
MAX_RATE_DEVIATION = 0.05


def load_firmware_model(path: Path) -> Model:
    """Return the model at `path`, a model file or an export, which must hold one detector."""
    model = load_model(path / "model.json" if path.is_dir() else path, with_reservoirs=False)
    if model.options.category:
        raise TinyforestError(
            f"{path} has a detector for each category: give --compatible-with the export that was flashed"
        )
    return model


def get_capacity(firmware: Model) -> Capacity:
    """Return what the loadable export of `firmware` can load."""
    layout = LoadableLayout.from_model(firmware.get_single_category().integer_model)
    layout.require_loadable()
    return layout.firmware_capacity


def get_pipeline(firmware: Model, options: Options) -> FeaturePipeline:
    """Return the pipeline of `firmware`, for a log whose recordings are as `options` says."""
    pipeline = firmware.get_single_category().schema.pipeline
    settings = pipeline.settings.replace(**{name: getattr(options, name) for name in LOG_OPTIONS})
    return pipeline.replace(settings=settings)


def require_same_rate(firmware: Model, rate: float | None) -> None:
    """Raise TinyforestError if `firmware` has windows, and samples at another `rate` in Hz than the log."""
    expected = firmware.options.rate
    if firmware.options.window and expected and rate and abs(rate / expected - 1) > MAX_RATE_DEVIATION:
        raise TinyforestError(
            f"the log's rate is {rate:g} Hz, and the --compatible-with firmware's is {expected:g} Hz: "
            "record at that rate"
        )


def inherit_options(firmware: Model, options: Options) -> Options:
    """Return `options` with the pipeline and capacity of `firmware`. An option that differs is an error."""
    saved, defaults = firmware.options.replace(input=firmware.input_type), OptionFields()
    capacity = get_capacity(firmware)
    fixed = (*FIXED_OPTIONS, *(() if saved.feature_settings.is_identity else ("range",)))
    for name in fixed:
        if (value := getattr(options, name)) not in (getattr(defaults, name), getattr(saved, name)):
            raise TinyforestError(
                f"{format_flag(name)} {value} conflicts with --compatible-with, which fixes it: drop it"
            )
    names = (*fixed, *INHERITED_OPTIONS, *(FOREST_OPTIONS if capacity.has_trees else ()))
    values: dict[str, Any] = {
        name: getattr(saved, name) for name in names if getattr(options, name) == getattr(defaults, name)
    }
    inherited = options.replace(**values, compatible_with=None, loadable=True)

    # The code is fixed, so this flash budget is used up when the blob reaches the capacity.
    board, integer_model = firmware.resolve_board(inherited), firmware.get_single_category().integer_model
    cost = Budget(board.core if board else None, LOADABLE_LAYOUT).estimate_cost(integer_model)
    free_bytes = capacity.max_blob_bytes - LoadableLayout.from_model(integer_model).table_bytes
    return inherited.replace(flash=cost.flash + free_bytes, ram=cost.ram)
