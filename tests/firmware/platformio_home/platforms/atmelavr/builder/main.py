from SCons.Script import AlwaysBuild, Default, DefaultEnvironment

env = DefaultEnvironment()
env.Replace(
    CC="avr-gcc", CXX="avr-g++", AS="avr-as", AR="avr-gcc-ar", RANLIB="avr-gcc-ranlib", SIZETOOL="avr-size"
)
env.Replace(PROGNAME="firmware", PROGSUFFIX=".elf")
program = env.BuildProgram()
hexadecimal = env.Command(
    "$BUILD_DIR/firmware.hex", program, "avr-objcopy -O ihex -R .eeprom $SOURCE $TARGET"
)
upload = 'avrdude -p $BOARD_MCU -c arduino -b 115200 -D -P "$UPLOAD_PORT" -U flash:w:$SOURCES:i'
AlwaysBuild(env.Alias("upload", hexadecimal, [env.VerboseAction(env.AutodetectUploadPort, "Port"), upload]))
Default(hexadecimal, "checkprogsize")
