"""The base class of everything that a model file holds."""

from typing import Any, Self

import msgspec


class Record(msgspec.Struct, frozen=True, eq=False, dict=True, forbid_unknown_fields=True):
    """Immutable data that the model file saves field by field.

    Array fields are annotated with the types of `common.arrays`. `__post_init__` also runs on
    loading, so a ValueError raised there rejects a corrupt file.
    """

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the given fields changed."""
        return type(self)(**msgspec.structs.asdict(self) | changes)


def require(condition: object, message: str) -> None:
    """Raise ValueError with `message` unless the invariant `condition` holds."""
    if not condition:
        raise ValueError(message)
