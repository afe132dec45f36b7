from SCons.Script import DefaultEnvironment

ARDUINO = "/usr/share/arduino/hardware/arduino/avr"

env = DefaultEnvironment()
shared = ["-Os", "-flto", "-mmcu=$BOARD_MCU"]
env.Append(
    CCFLAGS=[*shared, "-Wall", "-ffunction-sections", "-fdata-sections"],
    CFLAGS=["-std=gnu11", "-fno-fat-lto-objects"],
    CXXFLAGS=["-std=gnu++11", "-fno-exceptions", "-fno-threadsafe-statics", "-fpermissive"],
    ASPPFLAGS=["-mmcu=$BOARD_MCU"],
    LINKFLAGS=[*shared, "-Wl,--gc-sections", "-fuse-linker-plugin"],
    CPPDEFINES=[("F_CPU", "$BOARD_F_CPU"), ("ARDUINO", 10808), ("DECIMAL_DIG", "__DECIMAL_DIG__")],
    CPPPATH=[f"{ARDUINO}/cores/arduino", f"{ARDUINO}/variants/{env.BoardConfig().get('build.variant')}"],
    LIBS=["m"],
)
env.Prepend(LIBS=[env.BuildLibrary("$BUILD_DIR/FrameworkArduino", f"{ARDUINO}/cores/arduino")])
