"""Learns, tracks, reads and writes a unit's profile on the host, exactly as its device does."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tinyforest.codegen.status import Status
from tinyforest.common.arrays import Rows
from tinyforest.common.checksum import has_valid_crc
from tinyforest.common.errors import TinyforestError
from tinyforest.common.files import read_prefix, require_replaceable, write_atomically
from tinyforest.data.names import format_names
from tinyforest.distance.profile import MAX_ROW_COUNT, MAX_UINT16, PROTOTYPE_COUNT, REQUIRED_COUNT, Profile
from tinyforest.features.ranges import FeatureStatistics
from tinyforest.inference.predictor import predict_categories
from tinyforest.model.hashing import compute_pipeline_hash
from tinyforest.model.schema import CategoryModel, Model
from tinyforest.training.learner import Learner, observe_features, track_row

SKIP_REASONS = {Status.INVALID_INPUT: "invalid", Status.IDLE: "from a stopped machine"}


def learn_state(model: Model, data: Any, given: Mapping[str, Any], start_over: bool = False) -> Model:
    """Return `model` after its profile has learnt one more state from the healthy `data`.

    `given` holds read options. With `start_over`, the states learnt so far are discarded.
    """
    entry = _get_learning_entry(model)
    integer_model, space = entry.integer_model, entry.integer_model.profile_space
    profile = space.create_empty_profile() if start_over or not entry.profile else entry.profile
    if profile.state_count == PROTOTYPE_COUNT:
        raise TinyforestError(f"the profile holds its maximum of {PROTOTYPE_COUNT} states: use --start-over")
    learner, counts, learnt_rows = Learner(space.settings, profile), Counter[Status](), []
    for features, idle_count in _read_features(model, data, given):
        counts[Status.IDLE] += idle_count
        for row, observation in zip(features, observe_features(integer_model, features), strict=True):
            counts[status := learner.learn_row(observation)] += 1
            if status not in SKIP_REASONS:
                learnt_rows.append(row)
            if learner.row_count == MAX_ROW_COUNT:
                break
        if learner.row_count == MAX_ROW_COUNT:
            break

    unit = "windows" if model.options.window else "rows"
    suffix = "".join(f"; {counts[key]:,} were {text}" for key, text in SKIP_REASONS.items() if counts[key])
    if learner.status == Status.LEARNING:
        raise TinyforestError(
            f"learning needs {REQUIRED_COUNT} usable {unit}, got {learner.row_count}{suffix}: "
            "record the running machine for longer"
        )
    if learner.status == Status.NO_VARIATION:
        names = format_names([entry.schema.ranges.names[feature] for feature in learner.stuck_features])
        raise TinyforestError(
            f"there is nothing to learn, since {names} never changed in {learner.row_count:,} {unit}: "
            "check the sensor, and that the machine runs"
        )
    notes = [f"Learnt state {learner.profile.state_count} from {learner.row_count:,} {unit}{suffix}."]
    if learner.row_count == MAX_ROW_COUNT:
        notes.append(f"As on the device, any later {unit} were ignored.")
    if entry.tree_count and not learner.profile.uses_trees:
        notes.append(f"The trees alarm on this unit's healthy {unit}, so the profile scores without them.")
    ranges = entry.schema.ranges.replace(statistics=FeatureStatistics.from_rows(np.array(learnt_rows)))
    return _with_profile(
        model, entry.replace(schema=entry.schema.replace(ranges=ranges)), learner.profile, notes
    )


def track_drift(model: Model, data: Any, given: Mapping[str, Any]) -> Model:
    """Return `model` after one call of name_profile_track for each row or window of `data`."""
    entry, counts = _get_learning_entry(model), Counter[Status]()
    profile = _require_profile(entry)
    for features, _ in _read_features(model, data, given):
        for observation in observe_features(entry.integer_model, features):
            profile, status = track_row(profile, observation)
            counts[status] += 1
    note = (
        f"Tracking took {counts[Status.OK] + counts[Status.AT_LIMIT]:,} steps, {counts[Status.AT_LIMIT]:,} "
        f"of them at its limit, and skipped {counts[Status.ANOMALY]:,} anomalies."
    )
    return _with_profile(model, entry, profile, [note])


def encode_profile(model: Model) -> bytes:
    """Return the bytes that name_profile_save would write to blank storage."""
    entry = _get_learning_entry(model)
    return _require_profile(entry).to_bytes(compute_pipeline_hash(entry.integer_model))


def apply_profile(model: Model, data: bytes) -> Model:
    """Return `model` scoring with the profile in `data`: one storage slot, or two consecutive ones."""
    entry = _get_learning_entry(model)
    dimension_count = entry.integer_model.profile_space.dimension_count
    profile = Profile.from_bytes(data, dimension_count, compute_pipeline_hash(entry.integer_model))
    if not profile.state_count:
        raise TinyforestError("the profile has learnt no state: that unit scores with the trained model")
    return _with_profile(model, entry, profile, [])


def read_profile_file(path: Path) -> bytes:
    """Return the start of the file at `path`: enough for both slots of any profile."""
    return read_prefix(path, 2 * MAX_UINT16)


def write_profile_file(path: Path, data: bytes) -> None:
    """Write the profile `data` to `path`, which must be new or hold an earlier profile."""
    require_replaceable(path, "a profile", lambda file: has_valid_crc(read_profile_file(file)))
    write_atomically(path, data)


def _read_features(model: Model, data: Any, given: Mapping[str, Any]) -> Iterator[tuple[Rows, int]]:
    """Yield each batch's features, and the number of idle rows that were left out of them."""
    for predictions in predict_categories(model, data, None, given):
        yield predictions.drop_idle().features.values, int(predictions.idle_mask.sum())


def _get_learning_entry(model: Model) -> CategoryModel:
    entry = model.get_single_category()
    if not entry.integer_model.learning:
        raise TinyforestError("this model cannot learn a unit's profile: train it with --learn-on-device")
    return entry


def _require_profile(entry: CategoryModel) -> Profile:
    if not entry.profile:
        raise TinyforestError("this model has no profile yet: learn one from a unit's healthy log first")
    return entry.profile


def _with_profile(model: Model, entry: CategoryModel, profile: Profile, notes: list[str]) -> Model:
    """The training metrics describe another unit, so they are dropped."""
    assert entry.distance and entry.distance.learning
    distance = entry.distance.replace(learning=entry.distance.learning.replace(profile=profile))
    entry = entry.replace(distance=distance, threshold=profile.threshold, metrics=None, notes=tuple(notes))
    return model.replace(categories=(entry,), notes=())
