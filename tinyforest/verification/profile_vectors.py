"""Commands for firmware/harness/tinyforest_profile.h, with the results that Python expects."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

import numpy as np

from tinyforest.codegen.status import Status
from tinyforest.common.arrays import Ints, Rows
from tinyforest.common.checksum import CRC_BYTES
from tinyforest.distance.profile import REQUIRED_COUNT
from tinyforest.features.activity import IDLE_SCORE
from tinyforest.features.stream import transform_readings
from tinyforest.model.hashing import compute_pipeline_hash
from tinyforest.quantization.attribution import FeatureAttribution
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.quantization.reference import compute_expected_output
from tinyforest.training.learner import Learner, observe_features, track_row
from tinyforest.verification.distance_vectors import generate_feature_vectors

PROFILE_FUNCTION = "profile_learn"  # the adapter that runs the commands
OPERATION_BYTES = 4
NO_RESULT = 0xFFFFFFFF  # of a sample that completes no window
STATE_ROW_COUNT, TRACKED_ROW_COUNT, EXTREME_ROW_COUNT = REQUIRED_COUNT + 8, 48, 24
MIN_VECTOR_RESULTS, MIN_VECTOR_ROWS = 3, 48  # taken from the test vectors of the entry points
EXPLAINED_ROW_COUNT = 12
MAX_DATA_RESULTS = 2 * REQUIRED_COUNT


class Operation(IntEnum):
    INIT, START, SAVE, LOAD, ROW, LEARN, SCORE, TRACK = range(8)


@dataclass
class ProfileScript:
    """Runs each command that is added on the reference, and records its bytes and its result."""

    integer_model: IntegerModel
    commands: list[bytes] = field(default_factory=list)
    results: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._space = self.integer_model.profile_space
        self._learner = Learner(self._space.settings, self._space.create_empty_profile())
        self._append(Operation.INIT, 0)
        self.start_state()

    def start_state(self) -> None:
        self._learner = Learner(self._space.settings, self._learner.profile)
        self._append(Operation.START, Status.OK)

    def save_and_load(self) -> None:
        """Load from blank storage, save to both slots, and load."""
        self._append(Operation.LOAD, Status.BAD_CRC)
        for slot in range(2):
            data = self._learner.profile.to_bytes(compute_pipeline_hash(self.integer_model), sequence=slot)
            self._append(Operation.SAVE, (int.from_bytes(data[-CRC_BYTES:], "little") + slot) % 2**32)
        self._append(Operation.LOAD, Status.OK)

    def add_features(self, operation: Operation, rows: Rows) -> None:
        """Learn, score or track each of `rows` (rows, features of the schema)."""
        model, learner = self.integer_model, self._learner
        if operation == Operation.SCORE:
            results = list(self._compute_scores(rows))
        elif operation == Operation.LEARN:
            results = list(map(learner.learn_row, observe_features(model, rows)))
        else:
            results = []
            for observation in observe_features(model, rows):
                learner.profile, status = track_row(learner.profile, observation)
                results.append(status)
        for row, result in zip(rows[:, model.computed_features], results, strict=True):
            self._append(operation, result, row.tobytes())

    def add_readings(self, inputs: Rows) -> None:
        """Score, learn and track each of `inputs` (rows, inputs), from the pipeline's initial state."""
        model, learner, settings = (
            self.integer_model,
            self._learner,
            self.integer_model.schema.pipeline.settings,
        )
        trained, features = (
            compute_expected_output(model, inputs),
            transform_readings(model.schema.pipeline, inputs),
        )
        (min_votes, history_length), votes = settings.steady or (1, 1), []
        results = np.full(len(inputs), NO_RESULT)
        for index, observation in enumerate(observe_features(model, features)):
            is_idle = bool(settings.active) and trained.raw[index] == IDLE_SCORE
            score = int(trained.raw[index])
            if learner.profile.state_count and not is_idle:
                score = int(self._compute_scores(features[index : index + 1])[0])
            votes.append(
                score > (learner.profile.threshold if learner.profile.state_count else model.threshold)
            )
            is_anomaly = sum(votes[-history_length:]) >= min_votes and not is_idle
            if not model.schema.pipeline.is_identity and np.isnan(features[index]).any():
                learn_status = track_status = Status.IDLE if is_idle else Status.INVALID_INPUT
            else:
                learn_status = learner.learn_row(observation)
                learner.profile, track_status = track_row(learner.profile, observation)
            results[trained.row_indices[index]] = (
                score | is_anomaly << 16 | learn_status << 20 | track_status << 24
            )
        for row, result in zip(inputs, results, strict=True):
            self._append(Operation.ROW, result, row.tobytes())

    def explain_features(self, rows: Rows) -> None:
        """For the adapter profile_explain: explain each of `rows` (rows, features of the schema)."""
        for row, result in zip(rows, self._find_top_inputs(rows), strict=True):
            self._append(Operation.SCORE, result, row[self.integer_model.computed_features].tobytes())

    def explain_readings(self, inputs: Rows) -> None:
        """The same for each result of `inputs` (rows, inputs), from the pipeline's initial state."""
        model, results = self.integer_model, np.full(len(inputs), NO_RESULT)
        features = transform_readings(model.schema.pipeline, inputs)
        has_features = model.schema.pipeline.is_identity | ~np.isnan(features).any(axis=1)
        top_inputs = self._find_top_inputs(model.schema.ranges.number_type.cast(features))
        results[compute_expected_output(model, inputs).row_indices] = np.where(
            has_features, top_inputs, 0xFFFF
        )
        for row, result in zip(inputs, results, strict=True):
            self._append(Operation.ROW, result, row.tobytes())

    def to_arrays(self) -> tuple[Rows, Ints]:
        """Return the commands as rows of sizeof(profile_command_t) bytes, and their results."""
        sizes = _get_operand_bytes(self.integer_model)
        size = OPERATION_BYTES + -(-max(sizes) // OPERATION_BYTES) * OPERATION_BYTES
        content = b"".join(command.ljust(size, b"\0") for command in self.commands)
        return np.frombuffer(content, np.uint8).reshape(-1, size), np.array(self.results)

    def _compute_scores(self, rows: Rows) -> Ints:
        model, profile = self.integer_model, self._learner.profile
        rows = model.schema.ranges.number_type.cast(rows)
        return (
            model.compute_profile_scores(rows, profile)
            if profile.state_count
            else model.compute_raw_scores(rows)
        )

    def _find_top_inputs(self, rows: Rows) -> Ints:
        profile = self._learner.profile
        model = self.integer_model.with_profile(profile if profile.state_count else None)
        attribution = FeatureAttribution.from_integer_model(model)
        assert attribution
        return attribution.find_top_input(rows) & 0xFFFF

    def _append(self, operation: Operation, result: int, operand: bytes = b"") -> None:
        self.commands.append(operation.to_bytes(OPERATION_BYTES, "little") + operand)
        self.results.append(int(result))


def _generate_rows(
    integer_model: IntegerModel, rng: np.random.Generator, count: int, shift: float, spread: float = 1 / 16
) -> Rows:
    """Features around `shift` with the scale `spread`, both in widths of the alarm limits."""
    coding, ranges = integer_model.profile_space.term.coding, integer_model.schema.ranges
    noise = rng.standard_t(5, (count, len(coding.centers)))
    codes = (shift + spread * noise) * np.maximum(coding.high - coding.low, 256)
    return ranges.number_type.cast(coding.decode(codes).clip(ranges.low, ranges.high))


def _select_readings(integer_model: IntegerModel, input_vectors: Rows, min_row_count: int) -> Rows:
    count = max(MIN_VECTOR_RESULTS * integer_model.schema.pipeline.settings.window_length, min_row_count)
    return np.vstack([input_vectors[:count], input_vectors[-count:]])


def create_vector_script(integer_model: IntegerModel, input_vectors: Rows) -> ProfileScript:
    """Learn a state within the alarm limits and one outside, with outliers, tracking and saving between."""
    rng, script = np.random.default_rng(0), ProfileScript(integer_model)
    extremes = rng.permutation(generate_feature_vectors(integer_model))[:EXTREME_ROW_COUNT]
    generate_rows = partial(_generate_rows, integer_model, rng)
    script.add_features(Operation.SCORE, extremes[:4])
    script.add_features(Operation.TRACK, extremes[:1])
    script.add_features(Operation.LEARN, generate_rows(STATE_ROW_COUNT, 0))
    script.save_and_load()
    script.add_features(Operation.SCORE, np.vstack([generate_rows(16, 0, 1 / 4), extremes]))
    script.add_features(Operation.TRACK, np.vstack([generate_rows(TRACKED_ROW_COUNT, 1 / 32), extremes[:8]]))
    script.start_state()
    script.add_features(Operation.LEARN, np.vstack([generate_rows(STATE_ROW_COUNT, 0.7, 1 / 8), extremes]))
    script.add_features(Operation.SCORE, generate_rows(8, 0.7))
    script.add_readings(_select_readings(integer_model, input_vectors, MIN_VECTOR_ROWS))
    script.save_and_load()
    return script


def create_explain_script(integer_model: IntegerModel, input_vectors: Rows) -> ProfileScript:
    """Explain features before learning, and features and readings after learning and tracking."""
    rng, script = np.random.default_rng(0), ProfileScript(integer_model)
    extremes = rng.permutation(generate_feature_vectors(integer_model))[:EXPLAINED_ROW_COUNT]
    generate_rows = partial(_generate_rows, integer_model, rng)
    script.explain_features(extremes[:1])
    script.add_features(Operation.LEARN, generate_rows(STATE_ROW_COUNT, 0))
    script.add_features(Operation.TRACK, generate_rows(EXPLAINED_ROW_COUNT, 1 / 32))
    script.explain_features(np.vstack([generate_rows(EXPLAINED_ROW_COUNT, 0, 1 / 8), extremes]))
    script.explain_readings(_select_readings(integer_model, input_vectors, MIN_VECTOR_RESULTS))
    return script


def trim_commands(integer_model: IntegerModel, commands: Rows) -> bytes:
    """Join `commands`, the rows of `ProfileScript.to_arrays`, without their padding, for a serial port."""
    feature_bytes, reading_bytes = _get_operand_bytes(integer_model)
    sizes = np.select(
        [commands[:, 0] < Operation.ROW, commands[:, 0] == Operation.ROW], [0, reading_bytes], feature_bytes
    )
    return commands[np.arange(commands.shape[1]) < OPERATION_BYTES + sizes[:, None]].tobytes()


def _get_operand_bytes(integer_model: IntegerModel) -> list[int]:
    operands = integer_model.ranges, integer_model.schema.input_ranges
    return [len(ranges.names) * ranges.number_type.dtype.itemsize for ranges in operands]


def create_data_script(integer_model: IntegerModel, inputs: Rows) -> ProfileScript:
    """Learn from the start of the user's `inputs` (rows, inputs), and save the profile."""
    script, settings = ProfileScript(integer_model), integer_model.schema.pipeline.settings
    script.add_readings(inputs[: settings.window_length + MAX_DATA_RESULTS * settings.hop_length])
    script.save_and_load()
    return script
