"""Changes a model file in place: updates it, and drops or expires categories."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from tinyforest.common.errors import TinyforestError
from tinyforest.common.units import parse_age
from tinyforest.model.file import load_model, require_model_file, save_model
from tinyforest.model.option_table import RETRAIN_OPTIONS
from tinyforest.model.options import read_config_defaults
from tinyforest.model.schema import Category, CategoryModel, Model, format_category
from tinyforest.training.update import UpdateResult, update_model


def update_model_file(
    path: Path, data: Any, given: Mapping[str, Any], skip_alarms: bool = False, expire: str | None = None
) -> tuple[Model, UpdateResult, list[str]]:
    """Run `update_model` on the file at `path`, with the options in `given` and the maximum age `expire`.

    Return the saved model, the row counts and the names of the expired categories.
    """
    max_age = _parse_max_age(expire)
    with _lock_model(path) as model:
        options = model.options.override(read_config_defaults(model.options)).override(given, RETRAIN_OPTIONS)
        model, result = update_model(model, data, options, skip_alarms=skip_alarms)
        pruned = _drop_categories(_set_last_seen(model, result.categories, time.time()), (), max_age)
        save_model(pruned, path)
    return pruned, result, _list_dropped_names(model, pruned)


def prune_model_file(path: Path, names: Collection[str], expire: str | None) -> tuple[Model, list[str]]:
    """Drop the categories in `names` and those older than `expire` ("30d") from the file at `path`.

    Return the remaining model and the names of the dropped categories.
    """
    max_age = _parse_max_age(expire)
    with _lock_model(path) if names or expire else nullcontext(_load_with_timestamps(path)) as model:
        if not model.options.category:
            raise TinyforestError(f"{path} has no categories: train with --category")
        pruned = _drop_categories(model, names, max_age)
        if dropped := _list_dropped_names(model, pruned):
            save_model(pruned, path)
    return pruned, dropped


def _list_dropped_names(model: Model, pruned: Model) -> list[str]:
    return [format_category(category) for category in model.by_category if category not in pruned.by_category]


def _parse_max_age(expire: str | None) -> int | None:
    return None if expire is None else parse_age(expire, "--expire")


@contextmanager
def _lock_model(path: Path) -> Iterator[Model]:
    """Load the model under a file lock, which serializes concurrent read-modify-write cycles."""
    require_model_file(path)
    target = path.resolve()
    with FileLock(target.with_name(f".{target.name}.lock")):
        yield _load_with_timestamps(path)


def _load_with_timestamps(path: Path) -> Model:
    """A category that was never updated gets the file's modification time."""
    model = load_model(path)
    never_updated = [entry.category for entry in model.categories if entry.last_seen is None]
    return _set_last_seen(model, never_updated, path.stat().st_mtime)


def _set_last_seen(model: Model, categories: Collection[Category], timestamp: float) -> Model:
    if not (model.options.category and categories):
        return model
    changed = {
        category: model.by_category[category].replace(last_seen=int(timestamp)) for category in categories
    }
    return model.replace(categories=tuple((model.by_category | changed).values()))


def _drop_categories(model: Model, names: Collection[str], max_age: int | None) -> Model:
    """Drop the categories in `names`, and those with no new rows for `max_age` seconds."""
    dropped = {model.find_category(name).category for name in names}
    cutoff = -1 if max_age is None else time.time() - max_age
    remaining = tuple(
        entry
        for entry in model.categories
        if entry.category not in dropped and (entry.last_seen is None or entry.last_seen >= cutoff)
    )
    if not any(isinstance(entry, CategoryModel) for entry in remaining):
        raise TinyforestError(
            "that would leave no detector, so nothing was dropped: keep at least one category"
        )
    return model.replace(categories=remaining)
