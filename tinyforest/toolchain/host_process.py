"""The subprocess in which driver.py runs a detector. It has few imports, to start fast."""

import mmap
import runpy
import sys


def main(
    ffi_path: str,
    library_path: str,
    buffer_path: str,
    row_count: str,
    output_offset: str,
    function_index: str,
) -> None:
    ffi = runpy.run_path(ffi_path)["ffi"]
    with open(buffer_path, "r+b") as file:  # noqa: PTH123 (pathlib is slow to import)
        buffer = ffi.from_buffer(mmap.mmap(file.fileno(), 0))
    buffer[int(output_offset) - 1] = b"\1"  # a padding byte, which starts the stall timeout
    library = ffi.dlopen(library_path)  # cffi unloads it when its last reference is dropped
    library.driver_run_rows(buffer, int(row_count), buffer + int(output_offset), int(function_index))


if __name__ == "__main__":
    main(*sys.argv[1:])
