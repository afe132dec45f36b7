import shutil
import sys

import pytest

from tests.support import require_compiler
from tinyforest.toolchain import cache, compilers

SOURCE, DECLARATIONS = "EXPORT int twice(int x) { return 2 * x; }", "int twice(int x);"


@pytest.fixture
def load_uncached(tmp_path, monkeypatch):
    """Loads as a new process would, from an initially empty cache."""
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)
    return lambda source=SOURCE: cache.load_library.__wrapped__(source, DECLARATIONS)[1]


def test_cached_library_loads_without_compiler(load_uncached, monkeypatch):
    assert load_uncached().twice(4) == 8
    monkeypatch.setattr(compilers, "find_host_compiler", lambda: None)
    assert load_uncached().twice(5) == 10
    with pytest.raises(compilers.MissingToolError, match=r"\[compiler\]"):
        load_uncached(SOURCE.replace("2", "3"))


def test_corrupt_cached_library_is_rebuilt(load_uncached):
    key = (SOURCE, ("-O2",), sys.platform, cache.platform.machine())
    cache._get_cache_path(key, compilers.LIBRARY_SUFFIX).write_bytes(b"corrupt")
    assert load_uncached().twice(4) == 8


def test_ziglang_is_used_without_host_compiler(load_uncached, monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert "ziglang" in compilers.find_host_compiler()
    assert load_uncached().twice(21) == 42


def test_cross_compiler_is_found_in_platformio_packages(tmp_path, monkeypatch):
    require_compiler("avr")
    installed, downloaded = shutil.which("avr-gcc"), tmp_path / "packages/toolchain-atmelavr/bin/avr-gcc"
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PLATFORMIO_CORE_DIR", str(tmp_path))
    with pytest.raises(compilers.MissingToolError, match="apt-get install gcc-avr"):
        compilers.find_cross_tool("avr")
    downloaded.parent.mkdir(parents=True)
    downloaded.symlink_to(installed)
    assert compilers.find_cross_tool("avr") == str(downloaded)


def test_espressif_riscv_compiler_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PLATFORMIO_CORE_DIR", str(tmp_path))
    (path := tmp_path / "packages/toolchain-riscv32-esp/bin/riscv32-esp-elf-gcc").parent.mkdir(parents=True)
    path.touch(0o755)
    assert compilers.find_cross_tool("rv32") == str(path)
