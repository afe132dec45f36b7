import pytest

from tests.data.support import read_table
from tinyforest.data.options import ReadOptions


@pytest.fixture
def read_text(tmp_path):
    """Save text or bytes as log.csv, and read it with the given options."""

    def save_and_read(content, columns=None, echo=(), **options):
        path = tmp_path / "log.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table([path], ReadOptions(**options), columns, echo=echo)

    return save_and_read
