"""Find fonts on this machine for the characters that Matplotlib's own lacks."""

from contextlib import suppress

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font


def lacking(path: str, characters: set[str]) -> set[str]:
    font = FT2Font(path)
    return {character for character in characters if not font.get_char_index(ord(character))}


def candidates() -> list[font_manager.FontEntry]:
    """Every font, plain ones first. Matplotlib's cached list misses those that were installed after it was made."""
    manager = font_manager.fontManager
    for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
        with suppress(OSError, RuntimeError):  # such as a font of bitmaps
            manager.addfont(path)
    fonts = [font for font in manager.ttflist if not font.name.startswith("Last Resort")]  # It has a box for anything.
    return sorted(
        fonts, key=lambda font: (font.style != "normal", font.weight != 400, "Sans" not in font.name, font.name)
    )


def families_for(text: str) -> tuple[list[str], set[str]]:
    """The font families that together draw `text`, and the characters that no font has."""
    default = font_manager.FontProperties()
    families = list(default.get_family())
    missing = lacking(font_manager.findfont(default), {character for character in text if character.isprintable()})
    for font in candidates() if missing else []:
        with suppress(OSError, RuntimeError):
            if missing and (left := lacking(font.fname, missing)) != missing:
                families.append(font.name)
                missing = left
    return families, missing
