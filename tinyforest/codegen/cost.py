"""Flash, RAM and cycle bounds for a core, computed without a compiler.

Tables, state and buffers are counted exactly. Code is a sum over named fragments of the templates, each
with constants that `python -m benchmarks.calibrate` measures and writes to fragment_costs.csv.
"""

import csv
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tinyforest.common.boards import CORES

CONSTANTS_PATH = Path(__file__).with_name("fragment_costs.csv")
# These cores take the constants of a measured core, times factors on (code, stack frames, cycles).
DERIVED_CORES = {
    "cortex-m0": ("cortex-m0plus", (1.0, 1.0, 1.15)),  # a taken branch needs one more cycle
    "cortex-m7": ("cortex-m4", (1.06, 1.1, 1.1)),
    "cortex-m33": ("cortex-m4", (1.06, 1.1, 1.1)),
    "xtensa": ("rv32", (1.15, 2.0, 2.0)),  # only the code is checked, with the ESP8266's compiler
}
MEASURED_CORES = tuple(name for name in CORES if name not in DERIVED_CORES)

# (factor, offset) on each sum of constants: register allocation differs between combinations of fragments.
MARGINS = {"flash": (1.0, 6), "stack": (1.2, 8), "cycles": (1.1, 30)}
# (bytes, share) by family: code beyond these bytes gets this further margin, as jumps and spills multiply.
LONG_CODE_MARGINS = {"avr": (500, 0.06), "arm": (0, 0.07), "riscv": (0, 0.08)}
XTENSA_STACK_BYTES = 96  # it spills register windows to the stack
XTENSA_BRANCH_FACTOR = 1.4  # on the speed layout, whose thresholds it loads from a literal pool

type Constants = dict[tuple[str, str], dict[str, float]]  # (fragment, quantity) -> core -> value


@dataclass
class Usage:
    """What the C of one model consists of. `counts` maps a quantity to each fragment's multiplier."""

    table_bytes: float = 0  # flash
    state_bytes: float = 0  # RAM that the caller owns, including the inputs
    buffer_bytes: float = 0  # arrays on the stack
    counts: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))

    def add_fragment(self, name: str, copies: float = 0, runs: float = 0, frames: float = 0) -> None:
        """Count `copies` of the code in flash, `runs` in the slowest call, and `frames` on the stack."""
        for quantity, count in (("flash", copies), ("cycles", runs), ("stack", frames)):
            if count:
                self.counts[quantity][name] = self.counts[quantity].get(name, 0) + float(count)


@dataclass(frozen=True)
class Cost:
    """Upper bounds with every entry point linked: bytes, and cycles of the slowest call."""

    flash: int
    ram: int  # inputs, state and stack
    stack: int
    cycles: int


@cache
def load_constants() -> Constants:
    """The rows of fragment_costs.csv, in bytes or cycles."""
    rows = csv.DictReader(CONSTANTS_PATH.read_text(encoding="utf-8").splitlines())
    return {
        (row["fragment"], row["quantity"]): {core: float(row[core]) for core in MEASURED_CORES}
        for row in rows
    }


def sum_constants(usage: Usage, quantity: str, core: str) -> float:
    """The flash, stack or cycles of the fragments in `usage` on a measured `core`, with no margin."""
    constants = load_constants()
    try:
        return sum(count * constants[name, quantity][core] for name, count in usage.counts[quantity].items())
    except KeyError as error:
        error.add_note("add the fragment to benchmarks/reference_models.py, then run benchmarks.calibrate")
        raise


def _scale_constants(usage: Usage, quantity: str, core: str | None) -> float:
    """`sum_constants` with the proportional margins, for any core."""
    if not usage.counts[quantity]:
        return 0.0
    if core is None:
        return max(_scale_constants(usage, quantity, name) for name in MEASURED_CORES)
    if core in DERIVED_CORES:
        measured_core, factors = DERIVED_CORES[core]
        scale = dict(zip(MARGINS, factors, strict=True))[quantity]
        has_branches = any(name.startswith("branch") for name in usage.counts[quantity])
        if (core, quantity) == ("xtensa", "flash") and has_branches:
            scale *= XTENSA_BRANCH_FACTOR
        return scale * _scale_constants(usage, quantity, measured_core)
    total, (factor, _) = sum_constants(usage, quantity, core), MARGINS[quantity]
    if quantity == "flash":
        short_bytes, share = LONG_CODE_MARGINS[CORES[core].family]
        total += share * max(total - short_bytes, 0)
    return factor * total


def compute_marginal_cost(usage: Usage, core: str | None) -> tuple[float, float, float]:
    """Flash bytes, RAM bytes and cycles of `usage` without the margins' offsets, so that results add up."""
    code, frames, cycles = (_scale_constants(usage, quantity, core) for quantity in MARGINS)
    return code + usage.table_bytes, frames + usage.buffer_bytes + usage.state_bytes, cycles


def compute_cost(usage: Usage, core: str | None) -> Cost:
    """The bounds for a whole model's `usage` on `core`. None means the costliest measured core."""
    totals = zip(compute_marginal_cost(usage, core), MARGINS.values(), strict=True)
    flash, ram, cycles = (math.ceil(total + offset) for total, (_, offset) in totals)
    if core == "xtensa":
        ram += XTENSA_STACK_BYTES
    return Cost(flash, ram, ram - int(usage.state_bytes), cycles)
