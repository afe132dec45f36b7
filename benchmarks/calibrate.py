"""Measures the constants of tinyforest/codegen/fragment_costs.csv with real compilers and emulators.

Fragments are taken in the order of benchmarks/reference_models.py. A constant is the largest difference,
per copy or run, between a reference model and its baseline (by default nothing), after subtracting the exact
table bytes and the earlier fragments. A `spills` fragment takes the largest over all models of its group.
"""

import argparse
import itertools
import math
from dataclasses import dataclass

import numpy as np

from benchmarks.distance_models import generate_distance_models
from benchmarks.loadable_models import generate_loadable_models
from benchmarks.measurement import measure_model
from benchmarks.random_models import GENERATORS
from benchmarks.reference_models import GROUPS, get_builders
from tinyforest.codegen.cost import (
    CONSTANTS_PATH,
    MARGINS,
    MEASURED_CORES,
    Usage,
    compute_cost,
    load_constants,
)
from tinyforest.codegen.fragments import count_fragments
from tinyforest.common.files import write_atomically

FRAGMENTS = [name for fragments in GROUPS.values() for name in fragments]
MIN_FLASH_SCALE = 1000  # bytes: an excess is reported as a share of at least this


@dataclass(frozen=True)
class Case:
    usage: Usage
    measurements: dict  # core -> quantity -> value

    @classmethod
    def measure(cls, integer_model, optimize):
        return cls(count_fragments(integer_model, optimize), measure_model(integer_model, optimize))

    def compute_remainder(self, quantity, core, constants):
        """The measurement, less the exact bytes and the fragments in `constants`. NaN if it did not run."""
        exact = {"flash": self.usage.table_bytes, "stack": self.usage.buffer_bytes, "cycles": 0}[quantity]
        counts = self.usage.counts[quantity].items()
        known = sum(
            count * constants[name, quantity][core] for name, count in counts if (name, quantity) in constants
        )
        return self.measurements[core].get(quantity, math.nan) - exact - known


def compute_constant(name, quantity, references, constants):
    """One row of the file. Each of `references` is (case,) or (case, baseline). None if none counts it."""
    if not any(name in reference[0].usage.counts[quantity] for reference in references):
        return None
    values = []
    for reference in references:
        signed = list(zip((1, -1), reference, strict=False))
        if count := sum(sign * case.usage.counts[quantity].get(name, 0) for sign, case in signed):
            values.append(
                [
                    sum(sign * case.compute_remainder(quantity, core, constants) for sign, case in signed)
                    / count
                    for core in MEASURED_CORES
                ]
            )
    largest = np.fmax.reduce(values or np.zeros((1, len(MEASURED_CORES)))).clip(0)
    largest = np.nan_to_num(largest, nan=np.nanmax(largest))  # for a chip too small to run the models
    return dict(zip(MEASURED_CORES, (np.ceil((10 * largest).round(6)) / 10 + 0).tolist(), strict=True))


def calibrate_group(group):
    """The constants of `group`, given those on file for the groups before it."""
    earlier = FRAGMENTS[: FRAGMENTS.index(next(iter(GROUPS[group])))]
    constants = {key: row for key, row in load_constants().items() if key[0] in earlier}
    group_cases = []
    for name, entries in GROUPS[group].items():
        print(f"{group}: {name}", flush=True)
        references = [[Case.measure(*build()) for build in get_builders(entry)] for entry in entries]
        if not all(any(name in counts for counts in each[0].usage.counts.values()) for each in references):
            raise SystemExit(f"a reference model of {name} does not contain that fragment")
        group_cases += [[case] for reference in references for case in reference]
        for quantity in MARGINS:
            if row := compute_constant(
                name, quantity, group_cases if name.endswith(".spills") else references, constants
            ):
                constants[name, quantity] = row
    return {key: row for key, row in constants.items() if key[0] in GROUPS[group]}


def save_constants(group, measured):
    """Replace the rows of `group` and keep the others, one line for each constant so that changes merge."""
    load_constants.cache_clear()
    constants = {key: row for key, row in load_constants().items() if key[0] not in GROUPS[group]} | measured
    keys = [key for key in itertools.product(FRAGMENTS, MARGINS) if key in constants]
    rows = [(*key, *(f"{value:g}" for value in constants[key].values())) for key in keys]
    lines = map(",".join, [("fragment", "quantity", *MEASURED_CORES), *rows])
    write_atomically(CONSTANTS_PATH, "".join(f"{line}\n" for line in lines).encode())
    load_constants.cache_clear()


def report_excess(family, cases):
    """Print the estimates' excess over `cases`. Returns whether none is negative."""
    is_bounded = True
    for core in MEASURED_CORES:
        cells = []
        for quantity in MARGINS:
            pairs = [
                (
                    getattr(compute_cost(case.usage, core), quantity),
                    case.measurements[core].get(quantity, np.nan),
                )
                for case in cases
            ]
            estimated, measured = np.array(pairs).T
            scale = {"flash": measured.clip(MIN_FLASH_SCALE), "stack": 100, "cycles": measured}[quantity]
            low, median, high = np.nanpercentile(100 * (estimated - measured) / scale, [0, 50, 100])
            cells.append(
                f"{quantity} {low:5.1f} /{median:5.1f} /{high:5.1f} {'B' if quantity == 'stack' else '%'}"
            )
            is_bounded &= not low < 0
        print(f"{family:10} {core:9} {'   '.join(cells)}")
    return is_bounded


def check_estimates(model_count, seed):
    print("excess of the estimate over the measurement: least / median / worst")
    results = []
    for family, generate_models in (
        GENERATORS | {"distance": generate_distance_models, "loadable": generate_loadable_models}
    ).items():
        models = itertools.islice(generate_models(np.random.default_rng(seed)), model_count)
        results.append(report_excess(family, [Case.measure(*each) for each in models]))
    if not all(results):
        raise SystemExit("an estimate is below its measurement")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", choices=GROUPS, help="the groups to measure (default: all)")
    parser.add_argument(
        "--check", type=int, metavar="N", help="instead, compare on N random models per family"
    )
    parser.add_argument("--seed", type=int, default=1, help="for --check")
    arguments = parser.parse_args()
    if arguments.check:
        check_estimates(arguments.check, arguments.seed)
        return
    for group in GROUPS:
        if group in (arguments.groups or GROUPS):
            save_constants(group, calibrate_group(group))


if __name__ == "__main__":
    main()
