"""Renders NAME.h and NAME.c from sections: the kernel, the setters, the pipeline and optional functions."""

from collections.abc import Mapping, Sequence
from functools import partial

from tinyforest.codegen.layouts import create_layout
from tinyforest.codegen.layouts.loadable import LoadableLayout
from tinyforest.codegen.library import LibraryContext, LibrarySection, SectionRenderer
from tinyforest.codegen.pipeline import render_pipeline_section
from tinyforest.codegen.postprocessing import format_source, mark_single_callers
from tinyforest.codegen.profile import render_profile_section
from tinyforest.codegen.status import Status
from tinyforest.codegen.threshold import render_threshold_section
from tinyforest.distance.profile_scoring import CODE_STEP
from tinyforest.quantization.attribution import SCORE_DROP_OFFSET, FeatureAttribution
from tinyforest.quantization.axis import keys_to_ordered_bits
from tinyforest.quantization.integer_model import IntegerModel

MAX_EXPLAINED_FEATURES = 500  # avr-gcc rejects an array of 32 KB, even an unreferenced one


def render_library(
    integer_model: IntegerModel,
    name: str,
    model_hash: str,
    optimize: str = "size",
    sections: Sequence[SectionRenderer] = (),
    rate_thresholds: Mapping[float, int] | None = None,
    pipeline_hash: int = 0,
) -> dict[str, str]:
    """Return the text of NAME.h and NAME.c by file name; they compile for every core.

    `name` prefixes every symbol, `optimize` names the layout, and `sections` add optional functions.
    The header lists `rate_thresholds`, which are raw thresholds by false-alarm rate.
    The C accepts only blobs and profiles with `pipeline_hash`.
    """
    layout = create_layout(integer_model, optimize)
    library = LibraryContext(integer_model, name, model_hash, isinstance(layout, LoadableLayout))
    variables: dict[str, object] = {"layout": layout}
    if isinstance(layout, LoadableLayout):
        variables["blob_parts"] = layout.encode_parts(pipeline_hash, model_hash)
        sections = (partial(_render_loader_section, layout, pipeline_hash), *sections)
    kernel = LibrarySection("", library.render(layout.template, **variables), layout.helpers)
    render_threshold = partial(render_threshold_section, rate_thresholds or {})
    renderers: tuple[SectionRenderer, ...] = (
        _render_setter_section,
        render_pipeline_section,
        render_threshold,
        partial(render_profile_section, layout, pipeline_hash),
        *sections,
    )
    rendered = [kernel, *(section for render in renderers if (section := render(library)))]
    helpers = {helper for section in rendered for helper in section.helpers}
    body = "\n".join(section.source for section in rendered)
    body = mark_single_callers(body, f"{library.macro_prefix}_CALLED_ONCE")
    statuses = [status for status in Status if f"{library.macro_prefix}_STATUS_{status.name}" in body]
    return {
        f"{name}.h": format_source(library.render("c/library.h.j2", sections=rendered, statuses=statuses)),
        f"{name}.c": format_source(library.render("c/library.c.j2", body=body, helpers=helpers)),
    }


def render_explain_section(library: LibraryContext) -> LibrarySection | None:
    """Render name_explain(), the C form of `FeatureAttribution`.

    Return None for a model without feature statistics or with over MAX_EXPLAINED_FEATURES features.
    """
    attribution = FeatureAttribution.from_integer_model(library.integer_model)
    features, number_type = library.integer_model.computed_features, library.integer_model.ranges.number_type
    if not attribution or len(features) > MAX_EXPLAINED_FEATURES:
        return None
    variables = {
        "baseline_bits": attribution.baseline_values.view(f"u{number_type.dtype.itemsize}").T[features],
        "bin_edges": keys_to_ordered_bits(number_type, attribution.bin_edges).T[features],
        "bin_weights": attribution.weights.T[features],
        "input_indices": attribution.input_indices[features],
        "score_drop_offset": SCORE_DROP_OFFSET,
        "code_step": CODE_STEP,
    }
    header, source = (library.render(f"explain/explain.{suffix}.j2", **variables) for suffix in "hc")
    return LibrarySection(
        header, source, frozenset({"get_ordered_bits"} if number_type.name == "float" else ())
    )


def _render_loader_section(
    layout: LoadableLayout, pipeline_hash: int, library: LibraryContext
) -> LibrarySection:
    variables = {"layout": layout, "pipeline_hash": pipeline_hash}
    return library.render_section("loadable/model", **variables)


def _render_setter_section(library: LibraryContext) -> LibrarySection:
    converts_floats = library.integer_model.schema.input_ranges.type_name != "float"
    return LibrarySection(
        "", library.render("c/setters.c.j2"), frozenset({"get_bits"} if converts_floats else ())
    )
