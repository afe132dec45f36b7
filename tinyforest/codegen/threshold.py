"""The threshold that firmware can change at run time."""

from collections.abc import Mapping

from tinyforest.codegen.library import LibraryContext, LibrarySection


def render_threshold_section(rate_thresholds: Mapping[float, int], library: LibraryContext) -> LibrarySection:
    """Render name_threshold_*() and a macro per raw threshold in `rate_thresholds`.

    The keys of `rate_thresholds` are false-alarm rates, as fractions.
    """
    settings = library.integer_model.schema.pipeline.settings
    variables = {"settings": settings, "rate_thresholds": rate_thresholds}
    return library.render_section("threshold/threshold", **variables)
