"""The reference models of the loadable layout's cost fragments, and random ones for checks."""

from dataclasses import replace
from functools import partial

from benchmarks.distance_models import codes, forest, generate_distance_models, term
from tinyforest.codegen.layouts import create_layout
from tinyforest.codegen.layouts.loadable import LOADABLE_LAYOUT


def narrow_offset(integer_model):
    """Without trees a blob holds a 16-bit offset, which every trained model's fits."""
    if not (distance := integer_model.distance) or create_layout(integer_model, "size").has_trees:
        return integer_model
    return replace(integer_model, distance=distance.replace(offset=min(distance.offset, 29_000)))


def make_loadable(build):
    """Return a builder of the model of `build`, in the loadable layout."""
    return lambda: (narrow_offset(build()[0]), LOADABLE_LAYOUT)


def generate_loadable_models(rng):
    return ((narrow_offset(model), LOADABLE_LAYOUT) for model, _ in generate_distance_models(rng))


def list_loadable_fragments(build_axis):
    """`build_axis` builds a pure forest."""
    references = {
        "term": [codes(columns=4), codes("int16", columns=4)],
        "forest": [partial(build_axis, name) for name in ("float", "int16", "int32")],
        "search": [term(), term("int16", columns=16, exponent=(4, -1)), term("int32", columns=36)],
        "bounds": [term(bounded=2), term("int16", bounded=2)],
        "trees": [forest(), forest(dimensions=8), forest("int16", columns=16, dimensions=16)],
        "large_frame": [
            term("int32", columns=36, dimensions=5, prototypes=30, exponent=(-19, -2, 3), bounded=1),
            term("int16", columns=70, dimensions=9, exponent=(-2, 0, 3), bounded=1),
        ],
        "portable": [
            forest(columns=16, used_columns=6, center=1 << 30, exponent=12),
            forest("int32", columns=166, used_columns=7, trees=1, center=1 << 30, exponent=(0, 3), bounded=3),
        ],
    }
    read_pairs = [(term(prototypes=40), term(prototypes=2)), (term(terms=5), term(terms=1))]

    def pair_forests(*options):
        return [
            tuple(make_loadable(partial(build_axis, name, **each)) for each in options)
            for name in ("int16", "int32", "float")
        ]

    return {
        "loadable.read": [tuple(map(make_loadable, pair)) for pair in read_pairs],
        "loadable.forest_comparison": pair_forests({"trees": 16, "depth": 4}, {"trees": 2, "depth": 4}),
        "loadable.forest_feature": pair_forests(*({"columns": n, "trees": 16, "depth": 3} for n in (40, 3))),
        **{f"loadable.{name}": list(map(make_loadable, builders)) for name, builders in references.items()},
        "loadable.shift_test": [
            tuple(make_loadable(codes(name, columns=count, exponent=0)) for count in (70, 4))
            for name in ("int16", "int32")
        ],
    }
