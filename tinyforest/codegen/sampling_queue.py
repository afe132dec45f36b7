"""The C queue that carries readings from an interrupt to the main loop, and the size that it needs."""

import math

from tinyforest.codegen.budget import Budget
from tinyforest.codegen.library import LibraryContext, LibrarySection
from tinyforest.common.boards import Board
from tinyforest.quantization.integer_model import IntegerModel

MIN_ROW_COUNT, MAX_ROW_COUNT = 8, 256
DEFAULT_MHZ = 16


def render_queue_section(library: LibraryContext) -> LibrarySection | None:
    """Render name_queue_*(), with a reader for each form of `push`. A model without `push` has none."""
    if not library.integer_model.schema.is_stateful:
        return None
    sources = ["profile"] * bool(library.integer_model.learning) + ["model"] * library.is_loadable
    return library.render_section("queue/queue", parameter_sources=sources)


def estimate_queue_rows(integer_model: IntegerModel, board: Board, rate: float) -> int:
    """The buffer rows that hold what arrives at `rate` Hz during the slowest push on `board`."""
    seconds = Budget(board.core).estimate_cost(integer_model).cycles / (1e6 * (board.mhz or DEFAULT_MHZ))
    return min(MIN_ROW_COUNT + math.ceil(seconds * rate), MAX_ROW_COUNT)
