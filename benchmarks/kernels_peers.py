"""Other tools' C for a scikit-learn isolation forest, wrapped in the interface of a generated library.

Only tl2cgen takes an isolation forest; the others get a regression forest whose leaves are path
lengths. All return the mean path length, so none includes a score table or a range check.
"""

import contextlib
import copy
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import emlearn
import m2cgen
import micromlgen
import numpy as np
import tl2cgen
import treelite
from sklearn.ensemble import RandomForestRegressor

from tinyforest.forest.forest import average_path_length

HEADER = """
#include <stdbool.h>
#include <stdint.h>
typedef {c_type} model_input_t;
#define MODEL_N_INPUTS {column_count}
uint16_t model_score(const model_input_t *x);
bool model_is_anomaly(const model_input_t *x);
"""
# Returning the float's upper 16 bits has negligible cost and keeps the trees from being optimized away.
WRAPPER = """
uint16_t model_score(const model_input_t *x) {{
    union {{ float mean; uint32_t bits; }} result = {{0}};
    {call};
    return result.bits >> 16;
}}
bool model_is_anomaly(const model_input_t *x) {{ return false; }}
"""
SINGLE_PRECISION = (
    "#define double float\n"  # with the flag below: much smaller and faster than these tools' doubles
)
FLAGS = ("-fsingle-precision-constant", "-w")
LEAF_SCALE = 7


@dataclass(frozen=True)
class Peer:
    c_type: str
    code: str
    call: str

    def render_sources(self, column_count):
        source = f'#include "model.h"\n{self.code}\n{WRAPPER.format(call=self.call)}'
        return {
            "model.h": HEADER.format(c_type=self.c_type.replace("uint8", "int16"), column_count=column_count),
            "model.c": source,
        }


def scale_to_uint8(readings):
    return (np.asarray(readings, float) + 32768) // 256


def convert_to_regressor(forest, transform_thresholds=np.ceil):
    """emlearn tests `<` where scikit-learn tests `<=`, so integer thresholds are rounded up."""
    column_count = forest.n_features_in_
    regressor = RandomForestRegressor(len(forest.estimators_)).fit(np.zeros((1, column_count)), [0])
    regressor.estimators_ = copy.deepcopy(forest.estimators_)
    for tree in (estimator.tree_ for estimator in regressor.estimators_):
        tree.value[:, 0, 0] = tree.compute_node_depths() - 1 + average_path_length(tree.n_node_samples)
        tree.threshold[:] = transform_thresholds(tree.threshold)
    return regressor


def generate_emlearn(regressor, c_type):
    code = emlearn.convert(regressor, method="inline", dtype=c_type).save(name="peer")
    return Peer(c_type, code, f"result.mean = peer_predict((const {c_type} *)x, MODEL_N_INPUTS)")


def convert_to_integer_sum(peer):
    """Modify emlearn's C: 8-bit leaves, an integer sum and no division."""
    code = re.sub(
        r"return ([\d.]+)f;", lambda leaf: f"return {round(LEAF_SCALE * float(leaf[1]))};", peer.code
    )
    code = code.replace("inline float", "inline uint8_t").replace("float", "uint16_t")
    code = re.sub(r"return avg/\d+", "return avg", code)
    return Peer(peer.c_type, code, peer.call.replace("result.mean =", "return"))


def generate_tl2cgen(forest):
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(None):
        tl2cgen.generate_c_code(treelite.sklearn.import_model(forest), directory, {})
        main, header = (Path(directory, name).read_text() for name in ("main.c", "header.h"))
    declarations = re.sub("#include.*", "", header).replace("void postprocess", "static void postprocess")
    predict = main[main.index("void predict") : main.index("void postprocess")]
    code = f"{SINGLE_PRECISION}{declarations}static void postprocess(double *result) {{}}\n{predict}"
    return Peer("float", code, "predict((union Entry *)x, 1, &result.mean)")


def generate_peers(forest):
    rounded, exact = convert_to_regressor(forest), convert_to_regressor(forest, np.asarray)
    emlearn_uint8 = generate_emlearn(convert_to_regressor(forest, scale_to_uint8), "uint8_t")
    ported = micromlgen.port(exact)  # one method of a C++ class, which is plain C
    method = ported[ported.index("float predict(") : ported.index("protected:")]
    return {
        "emlearn": generate_emlearn(rounded, "int16_t"),
        "emlearn uint8": emlearn_uint8,
        "emlearn uint8, integer sum": convert_to_integer_sum(emlearn_uint8),
        "m2cgen": Peer(
            "float", SINGLE_PRECISION + m2cgen.export_to_c(exact), "result.mean = score((float *)x)"
        ),
        "micromlgen": Peer("float", method, "result.mean = predict((float *)x)"),
        "tl2cgen": generate_tl2cgen(forest),
    }
