"""Which way up a page is, from the shape of its lines of text."""

import math
from typing import Any

import numpy
from PIL import Image, ImageChops, ImageFilter

_LONGER_SIDE = 1200
_COARSENESS = (2, 4, 8, 16)
"""At one of these the letters of a page have run together into words, and the lines have not."""
_LEAST_CONTRAST = 40
_LEAST_INK = 60
"""In pixels. A page with less is blank but for specks."""
_LEAST_STROKES = 3
"""A row through text crosses more, and one through a drawing seldom."""
_SURE_RATIO = 1.4
_STRIPS = 8
_LINE_HEIGHTS = range(4, 80)


def likely_turns(image: Image.Image) -> list[int]:
    """Return the turns against the clock, in degrees, that may set the page upright. The likeliest is first.

    A page is turned at once only if its lines plainly run up and down.
    """
    ink = _ink_of(image)
    if ink.sum() < _LEAST_INK or max(_strokes_in_a_row(ink), _strokes_in_a_row(ink.T)) < _LEAST_STROKES:
        return [0]
    across, down = _lines_in(ink)
    if across >= _SURE_RATIO * down:
        return [0, 180] if _upright_bias(ink) < 0 else [0]
    sideways = [90, 270] if _upright_bias(numpy.rot90(ink)) >= 0 else [270, 90]
    return [*sideways, 0] if down >= _SURE_RATIO * across else [0, *sideways]


def _ink_of(image: Image.Image) -> Any:
    """Return where the page is darker than the paper around, so that shadows count for nothing."""
    gray = image.convert("L").reduce(math.ceil(max(image.size) / _LONGER_SIDE))
    paper = gray.reduce(4).filter(ImageFilter.BoxBlur(3)).resize(gray.size, Image.Resampling.NEAREST)
    ink = numpy.asarray(ImageChops.subtract(paper, gray)) > _LEAST_CONTRAST
    return ink & ~_rules_in(ink) & ~_rules_in(ink.T).T


def _rules_in(ink: Any) -> Any:
    """Return the long strokes that run across: those of tables, frames and bar codes."""
    height, width = ink.shape
    rules = numpy.zeros_like(ink)
    whole = width - width % 16
    rules[:, :whole] = ink[:, :whole].reshape(height, -1, 16).all(axis=2).repeat(16, axis=1)
    return rules


def _strokes_in_a_row(ink: Any) -> float:
    return float(numpy.count_nonzero(ink[:, 1:] & ~ink[:, :-1]) / numpy.count_nonzero(ink.any(axis=1)))


def _lines_in(ink: Any) -> tuple[float, float]:
    """Return how plainly the ink forms lines across the page and down it, as the ratio of their edges to others."""
    level = ink.astype(numpy.float32)
    ratios = [1.0]
    for _ in _COARSENESS:
        height, width = (side - side % 2 for side in level.shape)
        if min(height, width) < 8:
            break
        level = level[:height:2, :width] + level[1:height:2, :width]
        level = level[:, ::2] + level[:, 1::2]
        upper, left = (float(numpy.square(numpy.diff(level, axis=axis)).sum()) + 1 for axis in (0, 1))
        ratios.append(upper / left)
    return max(ratios), 1 / min(ratios)


def _upright_bias(ink: Any) -> float:
    """Return a positive number if lines that run across look upright, and a negative one if upside down.

    More Latin letters rise above a line's core than hang below it, and lines fill a page from the left.
    """
    above = below = 0.0
    for strip in numpy.array_split(ink, _STRIPS, axis=1):
        rows = strip.sum(axis=1)
        for start, end in _runs_in(rows > 0):
            if end - start in _LINE_HEIGHTS:
                line = rows[start:end]
                core = numpy.flatnonzero(line >= line.max() / 2)
                above, below = above + line[: core[0]].sum(), below + line[core[-1] + 1 :].sum()
    columns = numpy.trim_zeros(ink.sum(axis=0))
    leftness = numpy.average(numpy.linspace(1, -1, len(columns)), weights=columns)
    return float((above - below) / (above + below + _LEAST_INK) + 2 * leftness)


def _runs_in(flags: Any) -> Any:
    return numpy.flatnonzero(numpy.diff(flags, prepend=False, append=False)).reshape(-1, 2)
