"""The header, the setters, the choice of helpers, and user text in C names and comments."""

import re
import subprocess

import numpy as np
import pytest

from benchmarks.random_models import create_axis_model
from tests.codegen.support import build_axis_model, create_unbounded_ranges, write_library
from tests.support import require_program
from tinyforest.codegen.budget import LAYOUTS
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.templating import (
    create_macro_suffixes,
    derive_library_name,
    escape_comment,
    validate_library_name,
)
from tinyforest.common.errors import TinyforestError
from tinyforest.features.ranges import ValidRanges

SPECIAL_COLUMN_NAMES = (
    *("abs", "min", "PI", "A0", "int", "2x", "temp (°C)", "a*/b", "/*", "a b", "a_b", "A_B_10", "end\\"),
    *("??/", "two\nlines", "温度", "{{ name }}", "\u202eright to left", "x" * 500),
)
MACRO_PROGRAM = """
#include <stdio.h>
#include "pump.h"
int main(void) {
    printf("%d %d %d %d ", PUMP_IN_RPM, PUMP_IN_TEMP_C, PUMP_IN_MODE, PUMP_N_INPUTS);
    printf("%u %u %s", PUMP_THRESHOLD, PUMP_BROKEN, PUMP_MODEL_HASH);
}
"""
SETTER_PROGRAM = """
#include <stdio.h>
#include "model.h"
int main(void) {
    union { float as_float; int32_t as_int; } input;
    model_input_t x[2];
    while (fread(&input, 4, 1, stdin)) {
        model_set(x, 0, input.as_float);
        model_set_int(x, 1, input.as_int);
        printf("%ld %ld\\n", (long)x[0], (long)x[1]);
    }
}
"""


def test_header_defines_constants_and_documents_each_range(tmp_path):
    require_program("gcc", "gcc")
    ranges = ValidRanges(
        ("rpm", "temp (°C)", "mode"), "float", np.array([-8, 0.1, 2]), np.array([96, 0.3, 2])
    )
    header = render_library(build_axis_model([(0, 1.0, 10, 20)], ranges, 41_000), "pump", "abc123")["pump.h"]
    (tmp_path / "pump.h").write_text(header, encoding="utf-8")
    (tmp_path / "main.c").write_text(MACRO_PROGRAM)
    subprocess.run(["gcc", "main.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == "0 1 2 3 41000 65535 abc123"
    comments = re.findall(r"PUMP_IN_\w+.*/\*(.*)\*/", header)
    assert all(name in comment for name, comment in zip(ranges.names, comments, strict=True))
    bounds = [list(map(float, re.findall(r"-?[\d.]+", comment))) for comment in comments]
    assert bounds == [[-8, 96], [0.1, 0.3], [2]]
    assert re.findall(r"PUMP_STATUS_(\w+) =", header) == ["OK", "BAD_ARGUMENT"]


@pytest.mark.parametrize("type_name", ["int16", "int32"])
def test_setters_round_and_saturate_like_python(type_name, tmp_path):
    require_program("gcc", "gcc")
    ranges = create_unbounded_ranges(type_name, 2)
    write_library(build_axis_model([(0, 1, 10, 20)], ranges), tmp_path)
    (tmp_path / "main.c").write_text(SETTER_PROGRAM)
    sanitizers = ("-fsanitize=undefined", "-fno-sanitize-recover=all")
    subprocess.run(["gcc", *sanitizers, "main.c", "model.c"], cwd=tmp_path, check=True)
    examples = np.float32([2.5, -2.5, 0.49999997, -0.5, 1e30, -np.inf, np.nan]).view(np.int32)
    edges = np.float32([0, 0.5, 32767.5, 32768.5, 2**23, 2**24, 2**30, 2**31, np.inf]).view(np.int32)
    neighbors = (edges[:, None] + np.arange(-2, 3, dtype=np.int32)).ravel()
    noise = np.frombuffer(np.random.default_rng(0).bytes(40_000), np.int32)
    bits = np.concatenate([examples, neighbors, neighbors | np.int32(-(2**31)), noise, noise >> 15])
    stdout = subprocess.check_output([tmp_path / "a.out"], input=bits.tobytes())
    from_float, from_int = np.array(stdout.split(), np.int64).reshape(-1, 2).T
    low, high = ranges.number_type.min_value, ranges.number_type.max_value
    assert from_float[:7].tolist() == [3, -3, 0, -1, high, low, low]
    np.testing.assert_array_equal(from_float, ranges.number_type.cast(bits.view(np.float32)))
    np.testing.assert_array_equal(from_int, bits.clip(low, high))


@pytest.mark.parametrize("optimize", LAYOUTS)
def test_every_inline_helper_is_both_defined_and_called(optimize):
    """clang warns of an unused static inline function, but gcc does not."""
    for seed in range(24):
        integer_model = create_axis_model(np.random.default_rng(seed), tree_count=1 + seed % 6)
        source = render_library(integer_model, "model", "0", optimize)["model.c"]
        helper = r"(model_(?:get_\w*bits|read_u\d+))\("
        defined = set(re.findall(rf"MODEL_INLINE \w+ {helper}", source))
        assert defined == set(re.findall(helper, re.sub("MODEL_INLINE .*", "", source))), seed


def test_two_models_with_special_column_names_compile_in_one_cpp_file(tmp_path):
    require_program("g++", "g++")
    ones = np.ones(len(SPECIAL_COLUMN_NAMES))
    trees = [(column, 0.5, 10, 20) for column in range(len(ones))]
    integer_model = build_axis_model(trees, ValidRanges(SPECIAL_COLUMN_NAMES, "float", -ones, ones))
    write_library(integer_model, tmp_path, "size", "one")
    write_library(integer_model, tmp_path, "speed", "two")
    (tmp_path / "main.cpp").write_text(
        '#include "one.c"\n#include "two.c"\nfloat x[ONE_N_INPUTS];\n'
        "int main() { x[TWO_IN_2X] = 0.75f; return one_score(x) != two_score(x); }\n"
    )
    subprocess.run(["g++", "-std=c++11", "-Wall", "-Werror", "main.cpp"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)


def test_colliding_column_names_get_unique_macros():
    expected = ["A_B", "A_B_1_1", "A_B_1", "COLUMN_3", "E"]
    assert create_macro_suffixes(["a b", "a_b", "A_B_1", "温度", "é"]) == expected


def test_escape_comment_breaks_delimiters_and_trigraphs():
    assert escape_comment("a*/b /*/ ??/\n") == "a* /b / * / ? ?/ "
    assert escape_comment("x" * 50 + " + 59.04616012") == "x" * 50 + " + ..."


@pytest.mark.parametrize(
    ("directory_name", "expected"),
    [("Motor 2", "motor_2"), ("2nd", "detector_2nd"), ("math", "math_detector"), ("温", "detector")],
)
def test_derived_library_name_is_valid(directory_name, expected):
    assert validate_library_name(derive_library_name(directory_name)) == expected


@pytest.mark.parametrize("name", ["", "2x", "a-b", "_a", "a__b", "é", "Arduino", "stdint", "a" * 41])
def test_invalid_library_name_is_rejected(name):
    with pytest.raises(TinyforestError, match="--name"):
        validate_library_name(name)
