from SCons.Script import Default, DefaultEnvironment

env = DefaultEnvironment()
tools = {"CC": "gcc", "CXX": "g++", "AS": "as", "AR": "gcc-ar", "RANLIB": "gcc-ranlib", "SIZETOOL": "size"}
env.Replace(**{key: f"arm-none-eabi-{tool}" for key, tool in tools.items()})
env.Replace(PROGNAME="firmware", PROGSUFFIX=".elf")
shared = ["-Os", "-mthumb", f"-mcpu={env.BoardConfig().get('build.cpu')}"]
env.Append(
    CCFLAGS=[*shared, "-Wall", "-ffunction-sections", "-fdata-sections"],
    LINKFLAGS=[*shared, "-Wl,--gc-sections,--relax"],
    LIBS=["c", "gcc", "m"],
)
Default(env.BuildProgram(), "checkprogsize")
