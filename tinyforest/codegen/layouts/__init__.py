"""The representations of an integer model in C. All layouts of one model compute the same integers."""

from tinyforest.codegen.layouts.axis import AxisStreamLayout, BranchLayout
from tinyforest.codegen.layouts.base import Layout
from tinyforest.codegen.layouts.code_trees import CodeBranchLayout, CodeLayout, CodeStreamLayout
from tinyforest.codegen.layouts.distance import DistanceLayout
from tinyforest.codegen.layouts.hyperplane import DecayLayout, HyperplaneLayout, NearestNeighborLayout
from tinyforest.codegen.layouts.loadable import LOADABLE_LAYOUT, LoadableLayout
from tinyforest.quantization.axis import AxisIntegerModel
from tinyforest.quantization.hyperplane import HyperplaneIntegerModel
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.quantization.pairwise import PairwiseIntegerModel

AXIS_LAYOUTS: dict[str, type[AxisStreamLayout | BranchLayout]] = {
    "size": AxisStreamLayout,
    "speed": BranchLayout,
}
CODE_LAYOUTS: dict[str, type[CodeLayout]] = {"size": CodeStreamLayout, "speed": CodeBranchLayout}


def create_layout(integer_model: IntegerModel, optimize: str) -> Layout:
    """Return the layout of `integer_model` for `optimize`, "size", "speed" or LOADABLE_LAYOUT.

    A hyperplane forest has one layout for both goals, because multiplication dominates its run time.
    """
    if optimize == LOADABLE_LAYOUT:
        return LoadableLayout.from_model(integer_model)
    tree_layout = _create_tree_layout(integer_model, optimize)
    return DistanceLayout(integer_model, tree_layout) if integer_model.distance else tree_layout


def _create_tree_layout(integer_model: IntegerModel, optimize: str) -> Layout:
    match integer_model:
        case AxisIntegerModel() if (
            integer_model.distance and (layout := CODE_LAYOUTS[optimize](integer_model)).is_exact
        ):
            return layout
        case AxisIntegerModel():
            return AXIS_LAYOUTS[optimize](integer_model)
        case PairwiseIntegerModel() if integer_model.nearest:
            return NearestNeighborLayout(integer_model)
        case PairwiseIntegerModel() if integer_model.box.is_varying.any() and not integer_model.distance:
            return DecayLayout(integer_model)
        case HyperplaneIntegerModel():
            return HyperplaneLayout(integer_model)
    raise TypeError(f"no layout is registered for {type(integer_model).__name__}")
