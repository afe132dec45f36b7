import json
import sys

from tests.support import ENVIRONMENT, run_cli
from tinyforest.device.doctor import check_tools


def test_missing_tools_have_install_hints(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PLATFORMIO_CORE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    for module in ("ziglang", "unicorn", "platformio", "onnx"):
        monkeypatch.setitem(sys.modules, module, None)
    hints = {tool.name: tool.detail for tool in check_tools() if not tool.found}
    assert "[compiler]" in hints["C compiler"] and "gcc-avr" in hints["avr-gcc"]
    assert "[emulator]" in hints["Unicorn"] and "[platformio]" in hints["PlatformIO"]


def test_failing_compiler_is_reported_missing():
    broken = ENVIRONMENT | {"CC": "cc --no-such-option"}
    found = [
        json.loads(run_cli("doctor", "--json", env=env).stdout)["tools"][0]["found"]
        for env in (ENVIRONMENT, broken)
    ]
    assert found == [True, False]


def test_boards_command_lists_ids_and_limits():
    assert ["uno", "Arduino", "Uno", "avr", "16", "32,256", "2,048"] in map(
        str.split, run_cli("boards").stdout.splitlines()
    )
