"""Find installed fonts for the characters that matplotlib's own font lacks, such as Chinese ones."""

import functools

from matplotlib.font_manager import findfont, fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def is_drawable(words: str) -> bool:
    return all(_family_with(character) for character in _lacking(words))


def add_fallback_fonts(text: Text) -> None:
    """Put the families that `text` needs after its own. matplotlib takes each glyph from the first that has it."""
    own = text.get_fontfamily()
    needed = {_family_with(character) for character in _lacking(text.get_text())}
    if more := sorted(family for family in needed if family and family not in own):
        # Such a font often has no bold face, and matplotlib complains of that.
        text.set(fontfamily=[*own, *more], fontweight="normal")


def _lacking(words: str) -> set[str]:
    unusual = {char for char in words if not char.isascii() and char.isprintable()}
    return {char for char in unusual if ord(char) not in _code_points(findfont("DejaVu Sans"))}


def _family_with(character: str) -> str | None:
    for font in fontManager.ttflist:
        # Last Resort has every character, as a box that stands for its whole script.
        is_plain = font.style == "normal" and font.weight in (400, 500) and "Last Resort" not in font.name
        if is_plain and ord(character) in _code_points(font.fname):
            return font.name
    return None


@functools.cache
def _code_points(path: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(path).get_charmap())
    except OSError:  # matplotlib's list of fonts outlives one that is uninstalled
        return frozenset()
