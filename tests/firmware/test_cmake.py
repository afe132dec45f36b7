"""The export under CMake: as a subdirectory, and within mocks of ESP-IDF's and Zephyr's commands."""

import pytest

from tests.export.detectors import train_detector
from tests.firmware.boards import run_command
from tests.support import require_compiler, require_program
from tinyforest.toolchain.linker import ElfImage

PREAMBLE = """
cmake_minimum_required(VERSION 3.13)
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_C_COMPILER_FORCED TRUE)
project(firmware C)
add_library(platform INTERFACE)
target_compile_options(platform INTERFACE -mcpu=cortex-m0plus -mthumb ${LEVEL})
target_link_options(platform INTERFACE -mcpu=cortex-m0plus -mthumb -nostdlib -Wl,--entry=main,--gc-sections)
"""
APPLICATION = """
add_executable(app ../main.c)
target_link_libraries(app platform ${LIBRARY} gcc)  # the plain signature, as in the Pico SDK
"""
APPLICATION_WITH_OWN_FLAGS = """
add_executable(app main.c)
target_compile_options(app PRIVATE -mcpu=cortex-m0 -mthumb)
target_link_options(app PRIVATE -mcpu=cortex-m0 -mthumb -nostdlib -Wl,--entry=main)
add_subdirectory(motor)
target_link_libraries(app PRIVATE motor::detector gcc)
"""
INTEGRATIONS = {
    "subdirectory": """
        set(LIBRARY motor::detector)
        add_subdirectory(${EXPORT} motor)
    """,
    "esp-idf": """
        function(idf_component_register)
          cmake_parse_arguments(_ "" "" "SRCS;INCLUDE_DIRS" ${ARGN})
          add_library(component STATIC ${__SRCS})
          target_include_directories(component PUBLIC ${__INCLUDE_DIRS})
          target_link_libraries(component PRIVATE platform)
        endfunction()
        set(LIBRARY component)
        set(COMPONENT_DIR ${EXPORT})
        add_subdirectory(${EXPORT} motor)
    """,
    "zephyr": """
        function(zephyr_include_directories)
          target_include_directories(platform INTERFACE ${ARGN})
        endfunction()
        function(zephyr_library_named name)
          add_library(${name} STATIC)
          target_link_libraries(${name} PUBLIC platform)
        endfunction()
        function(zephyr_library_sources)
          target_sources(motor_detector PRIVATE ${ARGN})
        endfunction()
        set(LIBRARY motor_detector)
        add_subdirectory(${EXPORT}/zephyr motor)
    """,
}
# ESP-IDF first includes the file in script mode, where its registration macro returns.
REQUIREMENTS_SCRIPT = """
macro(idf_component_register)
  message("registered")
  return()
endmacro()
include(${COMPONENT_DIR}/CMakeLists.txt)
"""


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    require_program("cmake", "cmake make")
    require_compiler("cortex-m0plus")
    return train_detector().export(tmp_path_factory.mktemp("my project") / "motor", board="cortex-m0plus")


@pytest.mark.parametrize(
    ("integration", "level"),
    [*(("subdirectory", f"-O{level}") for level in "0123"), ("esp-idf", "-Og"), ("zephyr", "-O2")],
)
def test_flash_estimate_holds_at_every_optimization_level(export, tmp_path, integration, level):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/CMakeLists.txt").write_text(APPLICATION)
    (tmp_path / "CMakeLists.txt").write_text(
        f"{PREAMBLE}{INTEGRATIONS[integration]}\nadd_subdirectory(app)\n"
    )
    (tmp_path / "main.c").write_text(
        '#include "motor.h"\nint main(void) { return motor_score(0) + motor_is_anomaly(0); }\n'
    )
    run_command(
        "cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DEXPORT={export.folder}", f"-DLEVEL={level}"
    )
    run_command("cmake", "--build", tmp_path / "build")
    main_bytes = ElfImage.read(next(tmp_path.rglob("main.c.o*[!d]"))).flash
    assert 0 < ElfImage.read(tmp_path / "build/app/app").flash - main_bytes <= export.linked_flash


def test_esp_idf_reads_component_in_script_mode(export, tmp_path):
    (script := tmp_path / "requirements.cmake").write_text(REQUIREMENTS_SCRIPT)
    assert run_command("cmake", f"-DCOMPONENT_DIR={export.folder}", "-P", script) == "registered\n"


def test_cmake_target_inherits_cpu_flags(tmp_path):
    require_program("cmake", "cmake make")
    require_compiler("cortex-m0")
    train_detector().export(tmp_path / "motor", board="cortex-m0")
    (tmp_path / "CMakeLists.txt").write_text(PREAMBLE + APPLICATION_WITH_OWN_FLAGS)
    (tmp_path / "main.c").write_text('#include "motor.h"\nint main(void) { return motor_self_test(); }\n')
    run_command("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run_command("cmake", "--build", tmp_path / "build")
    assert "Tag_CPU_arch: v6S-M" in run_command("arm-none-eabi-readelf", "-A", tmp_path / "build/app")
