"""What a code review of each kind of export would find: unused definitions, bare tables and long lines."""

import re
from collections import Counter

import pytest

from tests.export.kinds import KINDS, render_kind, write_kind
from tests.firmware.boards import run_command
from tests.support import require_compiler, require_program
from tinyforest.codegen.postprocessing import MAX_LINE_LENGTH, format_source

WARNING_FLAGS = ("-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror")
# Each group compiles the same branches of the flash macros, so a macro must be used in one of its builds.
BUILD_GROUPS = {
    "host": [("gcc",), ("clang",)],
    "avr": [("avr-gcc", "-mmcu=atmega328p"), ("avr-gcc", "-mmcu=atmega328p", "-DMODEL_PORTABLE")],
}


def get_code(kind):
    """Return the header and the source without comments."""
    return [re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL) for text in render_kind(kind)[0].values()]


@pytest.mark.parametrize("group", BUILD_GROUPS)
@pytest.mark.parametrize("kind", KINDS)
def test_compilers_find_no_unused_macro_and_no_warning(tmp_path, kind, group):
    require_compiler("avr")
    require_program("clang", "clang")
    write_kind(kind, tmp_path)
    flags = (*WARNING_FLAGS, "-Wunused-macros", "-Wno-error=unused-macros", "-std=c99", "-fsyntax-only")
    outputs = [run_command(*command, *flags, "model.c", cwd=tmp_path) for command in BUILD_GROUPS[group]]
    unused = [set(re.findall(r"^model\.c:(\d+):.*is not used", output, re.MULTILINE)) for output in outputs]
    assert not set.intersection(*unused), outputs[0]


@pytest.mark.parametrize("kind", KINDS)
def test_every_private_name_and_struct_member_is_used(kind):
    header, source = get_code(kind)
    counts = Counter(re.findall(r"\b(?:model|MODEL)_\w+", header + source))
    public_macros = re.findall(r"\bMODEL_\w+", header)
    assert [
        name
        for name, count in counts.items()
        if count == 1 and name not in public_macros and "assert" not in name
    ] == []
    bodies = "".join(re.findall(r"struct \w* ?\{(.*?)\}", header + source, re.DOTALL))
    members = set(re.findall(r"(\w+)(?:\[[^;]*\])?[;,]", re.sub(r"\(.*\)", "", bodies)))
    assert members and members <= set(re.findall(r"(?:\.|->)(\w+)", source))


@pytest.mark.parametrize("kind", KINDS)
def test_every_table_has_a_comment(kind):
    for paragraph in render_kind(kind)[0]["model.c"].split("\n\n"):
        if table := re.search(r"^static const .*\n.*", paragraph, re.MULTILINE):
            assert re.search(r"^ */\*", paragraph[: table.end()], re.MULTILINE), paragraph


def test_long_statement_wraps_without_changing_tokens_or_comments():
    comment = "/* a, b + c, " + "d, " * 50 + "*/"
    statement = "    *out++ = " + " + ".join(f"compute_term(x[{index}], 1)" for index in range(20)) + ";"
    unchanged = f"#define SUM {statement}\n{comment}\n * {statement}\nx; {comment}\n"
    wrapped = format_source(f"{unchanged}{statement}\n").removeprefix(unchanged)
    assert wrapped.split() == statement.split()
    assert all(len(line) <= MAX_LINE_LENGTH and line.endswith((")", ";")) for line in wrapped.splitlines())
