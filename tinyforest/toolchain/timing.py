"""Modelled cycles for the cores that Unicorn emulates, assuming memory with no wait states.

The Cortex-M figures follow Arm's instruction timing tables, with the upper end of each range
and 2 cycles to refill the M3's and M4's pipeline. The M7 and M33 have no such table, and take the M4's.
RV32 follows lowRISC's Ibex.
"""

import functools
import re
from pathlib import Path

import numpy as np

from tinyforest.common.arrays import Rows
from tinyforest.toolchain.compilers import find_cross_tool, run_tool

TIMING_DTYPE = np.dtype([("bytes", "u1"), ("cycles", "u1"), ("branch_cycles", "u1"), ("writes_sp", "u1")])

_DISASSEMBLY_LINE = re.compile(r"^ *([0-9a-f]+):\t([0-9a-f ]+)\t([a-z]\S*)\t?([^@;#<\n]*)", re.MULTILINE)
_ARM_BRANCH = (
    r"(b|bl|bx|blx)(eq|ne|cs|cc|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)?(\.[nw])? |cbn?z|tb[bh]|\S+ pc,|.*pc\}"
)
_ARMV6_CYCLES = {r"ldr|str|bl |pop.*pc": 2}
_ARMV7_CYCLES = {
    "v?(push|pop|ldm|stm)": 1,
    "ldrd|strd": 3,
    "v?(ldr|str)|tb[bh]": 2,
    "[su]div": 12,
    "vdiv|vsqrt": 14,
}

# For each core: cycles by instruction pattern (other instructions take 1, and each register in a list
# 1 more), the pattern of branch instructions, and the cycles that a taken branch adds.
_TIMING_MODELS: dict[str, tuple[dict[str, int], str, int]] = {
    "cortex-m0": (_ARMV6_CYCLES, _ARM_BRANCH, 2),
    "cortex-m0plus": (_ARMV6_CYCLES, _ARM_BRANCH, 1),
    "cortex-m3": (_ARMV7_CYCLES | {"ml[as]": 2, "[su]mull": 5, "[su]mlal": 7}, _ARM_BRANCH, 2),
    **dict.fromkeys(
        ("cortex-m4", "cortex-m7", "cortex-m33"),
        (_ARMV7_CYCLES | {"vn?ml[as]|vfn?m[as]": 3}, _ARM_BRANCH, 2),
    ),
    "rv32": ({"[ls][bhw]u? ": 2, "mulh": 4, "mul": 3, "div|rem": 38}, "b|j|ret", 2),
}


def compute_instruction_timings(core: str, image_path: Path) -> Rows:
    """Disassemble an ELF image for `core`, and return TIMING_DTYPE records indexed by address / 2."""
    lines = _DISASSEMBLY_LINE.findall(run_tool([find_cross_tool(core, "objdump"), "-d", image_path]))
    timings = np.zeros(int(lines[-1][0], 16) // 2 + 1, TIMING_DTYPE)
    timings[[int(line[0], 16) // 2 for line in lines]] = [
        (len(code.replace(" ", "")) // 2, *_get_timing(core, f"{mnemonic} {operands}"))
        for _, code, mnemonic, operands in lines
    ]
    return timings


@functools.lru_cache(maxsize=1 << 14)
def _get_timing(core: str, instruction: str) -> tuple[int, int, bool]:
    cycle_table, branch_pattern, branch_cycles = _TIMING_MODELS[core]
    cycles = next((cycles for pattern, cycles in cycle_table.items() if re.match(pattern, instruction)), 1)
    if "{" in instruction:
        cycles += instruction.partition("{")[2].count(",") + 1
    writes_sp = re.search(r"push| sp[,!]|\[sp,", instruction)
    return cycles, branch_cycles if re.match(branch_pattern, instruction) else 0, bool(writes_sp)
