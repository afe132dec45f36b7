"""The C with which a unit learns its own baseline: the section of the library, and its cost."""

import numpy as np

from tinyforest.codegen.cost import Usage
from tinyforest.codegen.layouts.base import Layout
from tinyforest.codegen.layouts.distance import DistanceLayout
from tinyforest.codegen.layouts.stream import get_uint_bytes
from tinyforest.codegen.library import LibraryContext, LibrarySection
from tinyforest.common.arrays import Ints
from tinyforest.distance import profile, profile_scoring
from tinyforest.quantization.integer_model import IntegerModel

HEADER_BYTES = 5  # the version and the pipeline hash
LEARNER_BYTES = 14  # of name_learner_t, without its codes
STORAGE_BYTES = 12  # of name_storage_t, with 4-byte pointers
OBSERVATION_BYTES = 16  # of name_observation_t, without its values and codes


def render_profile_section(
    layout: Layout, pipeline_hash: int, library: LibraryContext
) -> LibrarySection | None:
    """Render name_profile_*() for the kernel `layout`, if it learns. A profile carries `pipeline_hash`."""
    if not (model := layout.integer_model).learning:
        return None
    space = model.profile_space
    quiet_features = tuple(feature for feature, _ in space.settings.quiet_limits)
    variables = {
        "layout": layout,
        "space": space,
        "settings": model.schema.pipeline.settings,
        "constants": vars(profile) | vars(profile_scoring),
        "profile_bytes": profile.get_slot_dtype(space.dimension_count).itemsize,
        "header_bytes": bytes([profile.PROFILE_VERSION]) + pipeline_hash.to_bytes(4, "little"),
        "extra_columns": _to_columns(model, space.extra_features),
        "varying_columns": _to_columns(model, space.settings.varying_features),
        "quiet_columns": _to_columns(model, quiet_features),
        "column_bits": 8 * get_uint_bytes(len(model.computed_features)),
    }
    return library.render_section("profile/profile", **variables)


def count_profile(usage: Usage, layout: DistanceLayout) -> None:
    """Add to `usage` the functions that learn, score, save and load a profile. Tracking is not counted.

    `usage` must hold the rest of the model already.
    """
    model = layout.integer_model
    space, pipeline, feature_count = model.profile_space, model.schema.pipeline, len(model.computed_features)
    extra_count, varying_count = (
        len(space.extra_features),
        int(np.isin(space.settings.varying_features, model.computed_features).sum()),
    )
    usage.table_bytes += HEADER_BYTES + (extra_count + varying_count) * get_uint_bytes(feature_count)
    usage.state_bytes += profile.get_slot_dtype(space.dimension_count).itemsize
    usage.state_bytes += LEARNER_BYTES + 2 * varying_count + STORAGE_BYTES
    # The trained kernel's buffers are never on the stack at the same time as these.
    observation_bytes = OBSERVATION_BYTES + 2 * (feature_count + space.dimension_count)
    usage.buffer_bytes += max(observation_bytes - 2 * (feature_count + space.term.dimension_count), 0)
    if not pipeline.is_identity and not (pipeline.windowing and pipeline.windowing.spectrum):
        # A call may compute the features and the trees twice. A spectrum's features only read its sums.
        usage.counts["cycles"] = {name: 2 * count for name, count in usage.counts["cycles"].items()}
    usage.add_fragment("profile.dimension", runs=space.dimension_count)
    usage.add_fragment("profile.term", runs=int(layout.is_term_stored.sum()))
    usage.add_fragment("profile", 1, runs=1, frames=1)
    usage.add_fragment("profile.large", space.dimension_count > 6)
    usage.add_fragment("profile.extra", extra_count > 0)
    usage.add_fragment("profile.varying", varying_count > 0, runs=varying_count)
    usage.add_fragment("profile.quiet", len(space.settings.quiet_limits))
    usage.add_fragment("profile.bounds", len(layout.coding_table.bounded_columns) > 0)
    if layout.has_trees:
        usage.add_fragment("profile.trees", 1, frames=1)
    if not pipeline.is_identity:
        usage.add_fragment("profile.pipeline", 1, runs=feature_count, frames=1)
        usage.add_fragment("profile.steady", bool(pipeline.settings.steady))
        usage.add_fragment("profile.active", bool(pipeline.settings.active))


def _to_columns(model: IntegerModel, features: Ints | tuple[int, ...]) -> list[int]:
    """The index of each of `features` among those that the C computes."""
    return np.searchsorted(model.computed_features, features).tolist()
