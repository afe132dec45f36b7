"""The budget that the options state, and the default fraction of a board where they state none."""

from tinyforest.codegen.budget import Budget
from tinyforest.codegen.cost import Cost
from tinyforest.codegen.layouts.loadable import LOADABLE_LAYOUT
from tinyforest.common.boards import Board
from tinyforest.model.options import Options

DEFAULT_FLASH_FRACTION, DEFAULT_RAM_FRACTION = 1 / 16, 1 / 8
MIN_IMPLIED_FLASH, MAX_IMPLIED_FLASH = 1024, 16 * 1024
LEARNER_FLASH, LEARNER_RAM = 4096, 512  # added to the implied limits for --learn-on-device
LOADER_FLASH = 1024  # added to the implied flash, so that --loadable does not shrink the detector


def get_explicit_budget(options: Options, board: Board | None) -> Budget:
    """The limits in `options` alone, for the core of `board`."""
    core = board.core if board else None
    layout = LOADABLE_LAYOUT if options.loadable else options.optimize
    return Budget(core, layout, options.flash_bytes, options.ram_bytes, options.max_cycles)


def get_implied_limits(options: Options, board: Board | None) -> dict[str, int]:
    """The default "flash" and "ram" limits in bytes. `--select none` keeps every tree, so it implies none."""
    if not (board and board.flash and board.ram) or options.select == "none" or options.ram is not None:
        return {}
    flash = round(board.flash * DEFAULT_FLASH_FRACTION / 1024) * 1024
    ram = int(board.ram * DEFAULT_RAM_FRACTION) + LEARNER_RAM * options.learn_on_device
    if options.flash is None:
        flash = min(max(flash, MIN_IMPLIED_FLASH), MAX_IMPLIED_FLASH)
        flash += LEARNER_FLASH * options.learn_on_device + LOADER_FLASH * options.loadable
        return {"flash": flash, "ram": ram}
    return {"ram": ram} if options.window else {}  # window state occupies RAM permanently


def get_training_budget(options: Options, board: Board | None) -> Budget:
    """The explicit and implied limits, capped at the capacity of `board`."""
    budget = get_explicit_budget(options, board).replace(**get_implied_limits(options, board))
    return _clamp_to_board(budget, board)


def widen_budget(budget: Budget, minimum_cost: Cost, options: Options, board: Board | None) -> Budget:
    """Raise each implied limit that `minimum_cost` exceeds by that cost. Explicit limits never change."""
    limits = {
        name: getattr(minimum_cost, name) + limit
        for name, limit in get_implied_limits(options, board).items()
        if getattr(minimum_cost, name) > getattr(budget, name)
    }
    return _clamp_to_board(budget.replace(**limits), board)


def _clamp_to_board(budget: Budget, board: Board | None) -> Budget:
    if not (board and board.flash and board.ram):
        return budget
    return budget.replace(
        flash=board.flash if budget.flash is None else min(budget.flash, board.flash),
        ram=board.ram if budget.ram is None else min(budget.ram, board.ram),
    )
