"""The sample rate's macro in the generated header."""

from tinyforest.codegen.library import LibraryContext, LibrarySection

MAX_INTEGER_RATE = 2**32 - 1


def render_rate_section(rate: float | None, library: LibraryContext) -> LibrarySection | None:
    """Render NAME_SAMPLE_RATE_HZ for `rate` in Hz, as an integer where it is one. None if it is unknown."""
    if rate is None:
        return None
    literal = f"{rate:.0f}UL" if rate == int(rate) <= MAX_INTEGER_RATE else repr(float(rate))
    return LibrarySection(library.render("c/sample_rate.h.j2", literal=literal), "")
