"""Draw users' text, in any script, with whichever installed fonts have its glyphs."""

import functools
import re

import numpy as np

from signs_and_steering import console

DEFAULT_FAMILY = "DejaVu Sans"  # Matplotlib ships it.
PLACEHOLDER_FAMILY = re.compile(r"last ?resort|blank|nonunicode", re.IGNORECASE)  # These draw boxes, or nothing.


def get_legible_text(text: str, fallback: str) -> str:
    """Return `text` without control characters, or `fallback` if no installed font has one of its glyphs."""
    text = console.sanitize_text(text)
    return text if all(map(_find_family, text)) else fallback


def get_class_label(name: str, class_id: object) -> str:
    """Return the text to draw for a class: its `name`, or its number if the name would be illegible."""
    return get_legible_text(name, f"class {class_id}")


def find_families(text: str) -> list[str]:
    """Return the font families that together can draw `text`, in Matplotlib's order of fallback."""
    return list(dict.fromkeys([DEFAULT_FAMILY, *filter(None, map(_find_family, text.replace("\n", "")))]))


def render_text(text: str, size_px: int) -> np.ndarray:
    """Return the uint8 coverage of one line, of shape (height, width).

    Matplotlib always shapes Arabic and Indic scripts. Pillow does so only if the system has FriBiDi.
    """
    from matplotlib import font_manager

    font = font_manager.get_font([_find_font_path(name) for name in find_families(text)])
    font.set_size(size_px, 72)
    font.set_text(text)
    font.draw_glyphs_to_bitmap()
    return np.array(font.get_image())


@functools.cache
def _find_family(character: str) -> str | None:
    return next((family for family in _list_families() if ord(character) in _read_code_points(family)), None)


@functools.cache
def _list_families() -> list[str]:
    from matplotlib import font_manager

    names = {
        entry.name
        for entry in font_manager.fontManager.ttflist
        if (entry.style, entry.weight) == ("normal", 400) and not PLACEHOLDER_FAMILY.search(entry.name)
    }
    return sorted(names, key=lambda name: (name != DEFAULT_FAMILY, name))


@functools.cache
def _read_code_points(family: str) -> frozenset[int]:
    from matplotlib import font_manager

    try:
        return frozenset(font_manager.get_font(_find_font_path(family)).get_charmap())
    except OSError, RuntimeError:  # FreeType cannot open every installed font.
        return frozenset()


def _find_font_path(family: str) -> str:
    from matplotlib import font_manager

    return font_manager.findfont(font_manager.FontProperties(family=[family]))
