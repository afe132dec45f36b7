"""The manual's examples run as written, and its links resolve."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ENVIRONMENT, ROOT, require_program

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks" / "README.md"]
# Lines that install, measure for minutes, or need a board or PlatformIO's registry.
SKIPPED_LINES = re.compile(
    r"pip |venv|pytest|benchmarks/|tinyforest (build|flash|record)|--on /|pio |arduino-cli|apt"
)


def extract_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


def extract_script(page):
    lines = "".join(extract_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return "\n".join(line for line in lines if not SKIPPED_LINES.search(line))


@pytest.mark.parametrize("page", [page for page in PAGES if extract_script(page)], ids=lambda page: page.stem)
def test_shell_examples_succeed(page, tmp_path):
    require_program("bash", "bash")
    if "--on emulator" in extract_script(page):
        require_program("simavr", "gcc-avr avr-libc simavr libsimavr-dev libelf-dev")
        require_program("arm-none-eabi-gcc", "gcc-arm-none-eabi")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    prelude = 'python() { "$PYTHON" "$@"; }; tinyforest() { python -m tinyforest "$@"; }\n'
    environment = ENVIRONMENT | {"PYTHON": sys.executable}
    result = subprocess.run(
        ["bash", "-ec", prelude + extract_script(page)],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        check=False,
    )
    assert (result.returncode, b"error:" in result.stderr) == (0, False), os.fsdecode(result.stderr)


def test_python_example_succeeds(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    exec(extract_blocks(ROOT / "docs" / "commands.md", "python")[0], {})
    assert "[ True]" in capsys.readouterr().out
    assert (tmp_path / "motor" / "lib" / "motor" / "src" / "motor.c").exists()


def list_anchors(page):
    """The anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
