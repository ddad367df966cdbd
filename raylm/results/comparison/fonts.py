"""Finds installed fonts for the letters that matplotlib's own font lacks, such as those of Chinese names."""

from collections.abc import Iterable
from dataclasses import dataclass

from matplotlib import font_manager

from raylm.terminal import printable

DEFAULT_FAMILY = "DejaVu Sans"  # It comes with matplotlib, and has Latin, Greek and Cyrillic letters.


@dataclass(frozen=True)
class Lettering:
    families: list[str]  # matplotlib takes each letter from the first of these that has it.
    missing: frozenset[str] = frozenset()

    def spell(self, text: str) -> str:
        """Write the letters that no font has as escapes. As empty boxes, two names would look the same."""
        return "".join(ascii(letter)[1:-1] if letter in self.missing else letter for letter in printable(text))


def lettering_for(texts: Iterable[str], *, is_for_browser: bool) -> Lettering:
    if is_for_browser:
        return Lettering([DEFAULT_FAMILY, "sans-serif"])  # A browser finds its own fonts.
    letters = {letter for text in texts for letter in printable(text) if not letter.isascii()}
    missing = letters - _letters_in(font_manager.findfont(DEFAULT_FAMILY), letters)
    families = [DEFAULT_FAMILY]
    for font in _upright_fonts():
        if not missing:
            break
        found = _letters_in(font.fname, missing)
        if found:
            families.append(font.name)
            missing -= found
    return Lettering(families, frozenset(missing))


def _upright_fonts() -> list[font_manager.FontEntry]:
    """The installed fonts of an ordinary weight, without "Last Resort", which draws a box for every letter."""
    fonts = [font for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight in (400, 500)]
    usable = [font for font in fonts if not font.name.startswith("Last Resort")]
    return sorted(usable, key=lambda font: (font.weight, font.name))


def _letters_in(font_file: str, letters: set[str]) -> set[str]:
    try:
        code_points = font_manager.get_font(font_file).get_charmap()
    except (OSError, RuntimeError):  # The font was removed, or FreeType cannot read it.
        return set()
    return {letter for letter in letters if ord(letter) in code_points}
