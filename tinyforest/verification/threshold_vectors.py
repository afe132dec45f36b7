"""Test vectors for the run-time threshold."""

import numpy as np

from tinyforest.codegen.status import Status
from tinyforest.common.arrays import Ints, Rows
from tinyforest.features.activity import IDLE_SCORE
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel

RUN_LENGTH = 96  # calls after each initialization: three times the longest --steady history
ALARM_PROBABILITIES = (1, 0, 0.1, 0.5, 0.9)  # one per run


def generate_threshold_vectors(integer_model: IntegerModel) -> tuple[Rows, Ints]:
    """Return the rows (calls, 3) and the expected values (calls,) of driver_call_threshold_apply."""
    rng, settings = np.random.default_rng(0), integer_model.schema.pipeline.settings
    min_votes, history_length = settings.steady or (1, 1)
    rows, expected = [], []
    for probability in ALARM_PROBABILITIES:
        threshold, verdicts = integer_model.threshold, []
        for index in range(RUN_LENGTH):
            requested = int(rng.choice([0, 1, 32767, 32768, INVALID_SCORE - 1, INVALID_SCORE]))
            status = Status.BAD_ARGUMENT if index and requested == INVALID_SCORE else Status.OK
            if index and status == Status.OK:
                threshold = requested
            is_above = rng.random() < probability
            scores = (threshold + 1, INVALID_SCORE) if is_above else (threshold, IDLE_SCORE)
            score = scores[int(rng.random() < 0.2)]
            verdicts.append(is_above)
            is_idle = bool(settings.active) and score == IDLE_SCORE
            rows.append((index == 0, requested, score))
            expected.append(2 * status + (sum(verdicts[-history_length:]) >= min_votes and not is_idle))
    return np.array(rows, "<u2"), np.array(expected)
