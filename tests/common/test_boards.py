import json
import random

import pytest

from tinyforest.common.boards import list_boards, load_board
from tinyforest.common.errors import TinyforestError

BOARD_FILE = 'name = "Pump board"\ncore = "cortex-m0"\nplatform = "ststm32"\nflash = 32768\nram = 4096\n'


def load_board_text(directory, text):
    (path := directory / "pump.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_board(path)


def test_list_boards_returns_complete_definitions():
    boards = list_boards()
    assert len(boards) == 20
    assert all(board.platform and board.mcu and board.mhz and board.flash > board.ram for board in boards)
    uno = load_board("UNO")
    assert (uno.id, uno.core, uno.mhz, uno.flash, uno.ram) == ("uno", "avr", 16, 32256, 2048)


@pytest.mark.parametrize("core", ["avr", "cortex-m0", "cortex-m4", "rv32"])
def test_bare_core_has_no_memory_limits(core):
    board = load_board(core)
    assert (board.core, board.platform, board.flash, board.ram) == (core, None, None, None)


@pytest.mark.parametrize(
    ("board_id", "expected"),
    [
        ("unno", "uno"),
        ("bluepill", "bluepill_f103c8"),
        ("mega2560", "megaatmega2560"),
        ("cortex-m0+", "cortex-m0"),
    ],
)
def test_unknown_board_id_suggests_closest_match(board_id, expected):
    with pytest.raises(TinyforestError, match=f"did you mean {expected}"):
        load_board(board_id)


@pytest.mark.parametrize("board_id", ["", ".", "x" * 5000, "a\0b", "a\0.toml", "missing.toml", "a\nb.toml"])
def test_malformed_board_id_raises_one_line_error(board_id):
    with pytest.raises(TinyforestError) as error:
        load_board(board_id)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("text", [BOARD_FILE, "\ufeff" + BOARD_FILE.replace("\n", "\r\n")])
def test_board_id_defaults_to_file_stem(tmp_path, text):
    board = load_board_text(tmp_path, text)
    assert (board.id, board.name, board.flash, board.baud) == ("pump", "Pump board", 32768, 115200)


def test_invalid_file_stem_requires_explicit_id(tmp_path):
    (path := tmp_path / "my board.toml").write_text(BOARD_FILE)
    with pytest.raises(TinyforestError, match=r"\$\.id"):
        load_board(path)
    path.write_text(f'id = "nucleo_f031k6"\n{BOARD_FILE}')
    assert load_board(path).id == "nucleo_f031k6"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("cortex-m0", "z80", "core must be one of"),
        ("32768", '"32KB"', "flash"),
        ("32768", "-1", "flash"),
        ("ram = 4096", "", "ram must be given"),
        ("ram", "sram", "sram"),
        ("ststm32", r"ststm32\nextra_scripts = x.py", "platform"),
        ("ststm32", "${sysenv.HOME}", "platform"),
        ("Pump board", r"a\nb", "one line"),
        ("4096", "4096\nmhz = nan", "mhz"),
        ("4096", "[" * 5000, "not a board file"),
        ("4096", "9" * 5000, "not a board file"),
        ("4096", "4096\n" + "#" * 100_000, "larger than"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_board_field_is_named_in_error(tmp_path, old, new, expected):
    with pytest.raises(TinyforestError, match=expected):
        load_board_text(tmp_path, BOARD_FILE.replace(old, new))


def test_fuzzed_board_file_loads_or_raises_one_line_error(tmp_path):
    rng, rejected_count = random.Random(0), 0
    for _ in range(1500):
        text = bytearray(BOARD_FILE.encode())
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(text))
            text[offset : offset + rng.randint(0, 3)] = rng.choice(
                [rng.randbytes(1), *(b"\n = [ { ' . - 0 \\".split(b" "))]
            )
        try:
            board = load_board_text(tmp_path, bytes(text))
            assert board.flash > 0 and board.ram > 0 and board.core.startswith("cortex")
        except TinyforestError as error:
            rejected_count += 1
            assert "\n" not in str(error)
    assert 0 < rejected_count < 1500


@pytest.fixture
def install_manifest(tmp_path, monkeypatch):
    monkeypatch.setenv("PLATFORMIO_CORE_DIR", str(tmp_path))

    def install(platform, build, flash=262144, frameworks=("arduino",), **upload):
        (directory := tmp_path / "platforms" / platform / "boards").mkdir(parents=True, exist_ok=True)
        upload |= {"maximum_size": flash, "maximum_ram_size": 512}
        manifest = {"name": "Mine", "build": {"f_cpu": "48000000L"} | build, "upload": upload}
        (path := directory / "myBoard.json").write_text(json.dumps(manifest | {"frameworks": frameworks}))
        return path

    return install


@pytest.mark.parametrize(
    ("platform", "build", "flash", "upload", "core", "expected_flash"),
    [
        ("atmelsam", {"cpu": "cortex-m0plus"}, 262144, {"offset_address": "0x2000"}, "cortex-m0plus", 253952),
        ("ststm32@17.0.0", {"cpu": "cortex-m7"}, 65536, {"offset_address": "0x08000000"}, "cortex-m7", 65536),
        ("espressif32", {"mcu": "esp32s3"}, 8 << 20, {}, "xtensa", 1310720),
        ("espressif32", {"mcu": "esp32c6"}, 4 << 20, {}, "rv32", 1310720),
        ("atmelavr", {"mcu": "atmega1284p"}, 130048, {}, "avr-mega", 130048),
        ("atmelavr", {"mcu": "attiny84"}, 8192, {}, "avr-tiny", 8192),
        ("atmelmegaavr", {"mcu": "attiny1614"}, 16384, {}, "avr", 16384),
    ],
)
def test_platformio_manifest_becomes_board(
    install_manifest, platform, build, flash, upload, core, expected_flash
):
    install_manifest(platform, build, flash, **upload)
    board = load_board("myboard")
    assert (board.id, board.core, board.flash, board.ram, board.mhz) == (
        "myBoard",
        core,
        expected_flash,
        512,
        48,
    )
    assert board.platform == platform.removesuffix("@17.0.0")


def test_platformio_board_without_arduino_has_no_platform(install_manifest):
    install_manifest("ststm32", {"cpu": "cortex-m33"}, frameworks=["zephyr"])
    assert load_board("myBoard").platform is None


def test_unsupported_or_truncated_manifest_raises_one_line_error(install_manifest):
    path = install_manifest("timsp430", {"mcu": "msp430g2553"})
    with pytest.raises(TinyforestError, match="'msp430g2553' is not an AVR"):
        load_board("myBoard")
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(TinyforestError, match=r"\A.*is not a board file.*\Z"):
            load_board("myBoard")
