"""The per-user directory for compiled host code and templates."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import platformdirs


@functools.cache
def get_cache_directory() -> Path:
    """Return the user's cache directory or, if that is not writable, one that lasts until exit."""
    try:
        directory = platformdirs.user_cache_path("tinyforest", appauthor=False, ensure_exists=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:  # a read-only home directory, as under cron or in a container
        directory = Path(tempfile.mkdtemp(prefix="tinyforest-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
