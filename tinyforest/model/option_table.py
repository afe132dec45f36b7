"""The declaration of every option, for Python, tinyforest.toml, the model file and the command line.

`--help` is built from this module, so it must not import NumPy.
"""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Annotated, Any, Literal, get_args, get_type_hints

from tinyforest.common.records import Record

COLUMNS = "Columns"
BUDGET = "Board and budget"
ALARMS = "Alarms"
SIGNALS = "Raw signals"
FOREST = "Forest"
FILE_FORMAT = "File format (detected unless given)"


class Scope(Flag):
    """The operations that accept an option. Training accepts all of them."""

    TRAIN = 0
    READ = auto()  # reading data for a saved model
    RETRAIN = auto()  # select and update
    EXPORT = auto()  # exporting a saved model
    IMPORT = auto()
    UNSAVED = auto()  # reset to its default in a saved model
    DIALECT = READ | RETRAIN | EXPORT | UNSAVED  # describes a data file, not a model


@dataclass(frozen=True)
class Option:
    """The help panel, metavar, help text and scope of one option."""

    panel: str
    metavar: str | None
    help: str
    scope: Scope = Scope.TRAIN
    is_comma_list: bool = False  # a tuple given as A,B,C; other tuples are repeatable options


class OptionFields(Record, frozen=True, eq=True, kw_only=True):
    """A new option is one field here. Its default must preserve the behaviour of models saved without it."""

    label: Annotated[
        str | None,
        Option(
            COLUMNS,
            "COL",
            "Optional. The column that marks faults: 1/0, true/false, yes/no, anomaly/normal or empty.",
            Scope.READ | Scope.RETRAIN,
        ),
    ] = None
    label_from_path: Annotated[
        bool,
        Option(COLUMNS, None, "The directory or file name is the label, as in normal/1.csv.", Scope.DIALECT),
    ] = False
    id: Annotated[
        tuple[str, ...],
        Option(
            COLUMNS, "COL", "A column to copy to the output, such as a timestamp.", Scope.READ | Scope.RETRAIN
        ),
    ] = ()
    ignore: Annotated[
        tuple[str, ...], Option(COLUMNS, "COL", "A column to exclude.", Scope.READ | Scope.RETRAIN)
    ] = ()
    keep: Annotated[
        tuple[str, ...],
        Option(COLUMNS, "COL", "Use this column as a reading, even if it looks like a clock."),
    ] = ()
    category: Annotated[
        tuple[str, ...], Option(COLUMNS, "COL", "Train one detector for each value of this column.")
    ] = ()
    range: Annotated[
        tuple[str, ...],
        Option(
            COLUMNS,
            "COL=LOW:HIGH",
            "The sensor's valid readings: other rows are not trained on, and score 65535.",
            Scope.RETRAIN,
        ),
    ] = ()
    tolerance: Annotated[
        tuple[str, ...],
        Option(COLUMNS, "COL=VALUE", "A change of this size or less is no reason to alarm.", Scope.RETRAIN),
    ] = ()
    input: Annotated[
        Literal["int16", "int32", "float"] | None,
        Option(
            COLUMNS,
            "int16|int32|float",
            "The type of the readings in C. Default: the smallest that holds them.",
            Scope.EXPORT | Scope.IMPORT,
        ),
    ] = None

    board: Annotated[
        str | None,
        Option(
            BUDGET,
            "ID",
            "A PlatformIO board id, a bare core or your own board file: see tinyforest boards.",
            Scope.RETRAIN | Scope.EXPORT,
        ),
    ] = None
    flash: Annotated[
        int | str | None,
        Option(BUDGET, "SIZE", "The flash budget, such as 2048 or 2KB.", Scope.RETRAIN | Scope.EXPORT),
    ] = None
    ram: Annotated[
        int | str | None,
        Option(BUDGET, "SIZE", "The RAM budget: inputs, state and stack.", Scope.RETRAIN | Scope.EXPORT),
    ] = None
    max_cycles: Annotated[
        int | None, Option(BUDGET, "N", "The worst-case cycles of one call.", Scope.RETRAIN | Scope.EXPORT)
    ] = None
    optimize: Annotated[
        Literal["size", "speed"],
        Option(
            BUDGET, "size|speed", "Make the trees small or fast. Default: size.", Scope.RETRAIN | Scope.EXPORT
        ),
    ] = "size"
    loadable: Annotated[
        bool,
        Option(
            BUDGET,
            None,
            "The firmware can load retrained parameters at run time.",
            Scope.RETRAIN | Scope.EXPORT,
        ),
    ] = False
    compatible_with: Annotated[
        str | None,
        Option(
            BUDGET,
            "MODEL",
            "Use this model's or export's pipeline and capacity, so that its firmware can load the result.",
        ),
    ] = None
    learn_on_device: Annotated[
        bool, Option(BUDGET, None, "The C can also learn each unit's own baseline.", Scope.RETRAIN)
    ] = False
    select: Annotated[
        str | None,
        Option(
            BUDGET,
            "greedy|tiws|none",
            "greedy (the default): a distance model, plus trees given labelled faults. "
            "tiws: a forest selected by TiWS. none: an unsupervised forest.",
            Scope.RETRAIN,
        ),
    ] = None
    name: Annotated[
        str | None,
        Option(BUDGET, "NAME", "The prefix of the C files and symbols.", Scope.EXPORT | Scope.IMPORT),
    ] = None

    false_alarms: Annotated[
        str | float,
        Option(
            ALARMS,
            "RATE",
            "The false-alarm rate: 1% (the default) or, with a sample rate, 1/hour.",
            Scope.RETRAIN,
        ),
    ] = "1%"
    rate: Annotated[
        float | None,
        Option(ALARMS, "HZ", "Rows per second. Default: from the file or its clock.", Scope.RETRAIN),
    ] = None
    contamination: Annotated[
        str | float | None,
        Option(ALARMS, "FRACTION", "The fraction of the unlabelled rows that are faults.", Scope.RETRAIN),
    ] = None
    threshold: Annotated[
        str | float | None,
        Option(
            ALARMS,
            "VALUE",
            "A score (0.6), a scaled score (0.5s) or a percentile of the training rows (95%).",
            Scope.RETRAIN | Scope.EXPORT | Scope.IMPORT,
        ),
    ] = None

    window: Annotated[int | None, Option(SIGNALS, "N", "Score windows of N rows, not single rows.")] = None
    hop: Annotated[int | None, Option(SIGNALS, "N", "Rows between window starts. Default: --window.")] = None
    window_features: Annotated[
        tuple[str, ...],
        Option(
            SIGNALS,
            "A,B",
            "Any of spectrum, power, kurtosis, envelope, impulsiveness, flat, mean, rms, crest, min, max, "
            "p2p, slope, crossings, band1 to band8. Default: chosen from the signals and the budget.",
            is_comma_list=True,
        ),
    ] = ()
    band: Annotated[
        tuple[str, ...], Option(SIGNALS, "LOW:HIGH", "A frequency band to monitor in each signal, in Hz.")
    ] = ()
    highpass: Annotated[
        float | None, Option(SIGNALS, "HZ", "The cutoff of a high-pass filter before the window features.")
    ] = None
    allow_quieter: Annotated[
        bool, Option(SIGNALS, None, "Less vibration than in training is never a reason to alarm.")
    ] = False
    feature: Annotated[
        tuple[str, ...], Option(SIGNALS, "NAME=EXPR", "Add or replace a column, such as 'power=volts*amps'.")
    ] = ()
    smooth: Annotated[
        int | str | None,
        Option(SIGNALS, "auto|N", "Add each column's moving average over about N rows. auto is 8."),
    ] = None
    active: Annotated[
        str | None,
        Option(
            SIGNALS, "EXPR", "The machine runs where this holds, such as 'rpm > 100'. Other rows are idle."
        ),
    ] = None
    steady: Annotated[
        str | None, Option(SIGNALS, "K/N", "Alarm only if at least K of the last N verdicts are anomalies.")
    ] = None
    recording: Annotated[
        str | None, Option(SIGNALS, "COL", "A column whose value changes where a new recording starts.")
    ] = None
    recording_rows: Annotated[int | None, Option(SIGNALS, "N", "Start a new recording every N rows.")] = None

    seed: Annotated[
        int, Option(FOREST, "N", "Default: 0. The same data and seed give the same model.", Scope.RETRAIN)
    ] = 0
    kind: Annotated[str | None, Option(FOREST, "KIND", "standard (the default), extended or pairwise.")] = (
        None
    )
    trees: Annotated[int | None, Option(FOREST, "N", "Trees to grow before selection.")] = None
    samples: Annotated[
        int | float | None,
        Option(FOREST, "N|FRACTION", "Rows per tree: a count, or a fraction such as 0.5. Default: 256."),
    ] = None
    max_features: Annotated[
        int | float, Option(FOREST, "N|FRACTION", "Columns per tree: a count or a fraction. Default: all.")
    ] = 1.0
    bootstrap: Annotated[bool, Option(FOREST, None, "Sample each tree's rows with replacement.")] = False
    extension: Annotated[
        int | None, Option(FOREST, "N", "Extended: columns per split, minus one. Default: all.")
    ] = None
    scale: Annotated[bool, Option(FOREST, None, "Extended: standardize the columns. On by default.")] = True
    nearest: Annotated[
        bool,
        Option(FOREST, None, "Pairwise: leaves measure the distance to their nearest row. On by default."),
    ] = True
    pool: Annotated[int | None, Option(FOREST, "N", "Pairwise: training rows shared by the leaves.")] = None
    store_rows: Annotated[
        bool, Option(FOREST, None, "Pairwise: export the --pool rows themselves, not means of five rows.")
    ] = False

    separator: Annotated[
        str | None,
        Option(FILE_FORMAT, "CHAR", "One character, or tab, space, comma or semicolon.", Scope.DIALECT),
    ] = None
    decimal: Annotated[
        str | None, Option(FILE_FORMAT, "point|comma", "The decimal separator.", Scope.DIALECT)
    ] = None
    header: Annotated[
        int | None, Option(FILE_FORMAT, "LINE", "The line with the column names; 0 for none.", Scope.DIALECT)
    ] = None
    names: Annotated[
        tuple[str, ...],
        Option(
            FILE_FORMAT,
            "A,B,C",
            "The names of all columns, for input without a header.",
            Scope.READ | Scope.RETRAIN | Scope.IMPORT,
            is_comma_list=True,
        ),
    ] = ()
    encoding: Annotated[
        str, Option(FILE_FORMAT, "NAME", "The text encoding, if not UTF-8.", Scope.DIALECT)
    ] = "utf-8-sig"
    variable: Annotated[
        tuple[str, ...],
        Option(
            FILE_FORMAT,
            "A,B",
            "The arrays to read from a MATLAB, NumPy, HDF5 or JSON file.",
            Scope.DIALECT,
            is_comma_list=True,
        ),
    ] = ()
    sheet: Annotated[str | None, Option(FILE_FORMAT, "NAME", "The sheet of a workbook.", Scope.DIALECT)] = (
        None
    )
    buffer_per_line: Annotated[
        int | None,
        Option(FILE_FORMAT, "CHANNELS", "Each line is one window of interleaved samples.", Scope.DIALECT),
    ] = None


_ANNOTATIONS = get_type_hints(OptionFields, include_extras=True)
OPTION_TYPES: dict[str, Any] = {name: get_args(hint)[0] for name, hint in _ANNOTATIONS.items()}
OPTIONS: dict[str, Option] = {name: get_args(hint)[1] for name, hint in _ANNOTATIONS.items()}


def list_options(scope: Scope) -> tuple[str, ...]:
    """The names of the options that `scope` accepts, in declaration order."""
    return tuple(name for name, option in OPTIONS.items() if scope in option.scope)


TRAIN_OPTIONS = list_options(Scope.TRAIN)
READ_OPTIONS = list_options(Scope.READ)
RETRAIN_OPTIONS = list_options(Scope.RETRAIN)
EXPORT_OPTIONS = list_options(Scope.EXPORT)
IMPORT_OPTIONS = list_options(Scope.IMPORT)
DIALECT_OPTIONS = list_options(Scope.DIALECT)


def format_flag(name: str) -> str:
    """The command-line spelling of the option `name`."""
    return "--" + name.replace("_", "-")
