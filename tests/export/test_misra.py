"""cppcheck's MISRA C:2012 add-on on every kind of export."""

import re

import pytest

from tests.export.detectors import train_detector
from tests.export.kinds import KINDS, write_kind
from tests.firmware.boards import run_command
from tests.support import require_program

ADVISORY_RULES = """
    1.2 2.3 2.4 2.5 2.6 2.7 4.2 5.9 8.7 8.9 8.11 8.13 10.5 11.4 11.5 12.1 12.3 12.4 13.3 13.4 15.1 15.4 15.5
    17.5 17.8 18.4 18.5 19.2 20.1 20.5 20.10 21.12
"""
CONFIGURATIONS = {
    "arm": ("--platform=unix32", "-D__GNUC__", "-D__ARM_FEATURE_CLZ"),
    "avr": ("--platform=avr8", "-D__GNUC__", "-D__AVR__", "-D__AVR_HAVE_LPMX__", "-D__AVR_HAVE_MUL__"),
}
AVR_LIBC_MACROS = (
    "-DPROGMEM=",
    *(f"-Dpgm_read_{unit}(address)=(*(address))" for unit in ("byte", "word", "dword")),
)


@pytest.fixture(scope="module")
def allowed_rules(tmp_path_factory):
    require_program("cppcheck", "cppcheck")
    directory = train_detector().export(tmp_path_factory.mktemp("misra") / "motor").folder
    deviations = re.findall(
        r"^\| (\d+\.\d+) \|", (directory / "lib/motor/MISRA.md").read_text(), re.MULTILINE
    )
    return {*ADVISORY_RULES.split(), *deviations}


@pytest.mark.parametrize(
    ("kind", "configuration"),
    [*((kind, "arm") for kind in KINDS), *((kind, "avr") for kind in ("distance", "loadable", "extended"))],
)
def test_required_rules_have_only_listed_deviations(tmp_path, allowed_rules, kind, configuration):
    write_kind(kind, tmp_path)
    options = (*CONFIGURATIONS[configuration], *AVR_LIBC_MACROS, "--template={id} {file}:{line} {code}")
    output = run_command("cppcheck", "-q", "--addon=misra", "--std=c99", *options, "model.c", cwd=tmp_path)
    findings = re.findall(r"^(?:misra-c2012-)?(\S+) (model\.[ch]:.*)", output, re.MULTILINE)
    assert any(rule == "15.5" for rule, _ in findings), output  # the add-on ran: early returns are advisory
    assert [finding for finding in findings if finding[0] not in allowed_rules] == []
