"""Attached boards: serial ports, the verification harness, the recorder and PlatformIO."""
