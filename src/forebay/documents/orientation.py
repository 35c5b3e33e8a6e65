"""Which way up a page is, from the shape of its lines of text."""

import math
from array import array
from itertools import groupby

from PIL import Image, ImageChops, ImageFilter

_LONGER_SIDE = 1200
_COARSENESS = (2, 4, 8, 16)
"""The scales to try. At one of them the letters have run together into words, and the lines have not."""
_LEAST_CONTRAST = 40
_LEAST_INK = 60
"""A page with fewer pixels of ink than this is blank but for specks."""
_LEAST_STROKES = 2.5
"""A row of pixels through text crosses more strokes than this, and one through a drawing seldom does."""
_SHORTEST_RULE = 16
_SURE_RATIO = 1.4
_STRIPS = 8
_LINE_HEIGHTS = range(4, 80)


def likely_turns(image: Image.Image) -> list[int]:
    """Return the turns against the clock, in degrees, that may set the page upright. The likeliest is first.

    A page is turned at once only if its lines plainly run up and down.
    """
    ink = _ink_of(image)
    turned = ink.transpose(Image.Transpose.ROTATE_90)
    if ink.histogram()[255] < _LEAST_INK or max(_strokes_in_a_row(ink), _strokes_in_a_row(turned)) < _LEAST_STROKES:
        return [0]
    across, down = _lines_in(ink)
    if across >= _SURE_RATIO * down:
        return [0, 180] if _upright_bias(ink) < 0 else [0]
    sideways = [90, 270] if _upright_bias(turned) >= 0 else [270, 90]
    return [*sideways, 0] if down >= _SURE_RATIO * across else [0, *sideways]


def _ink_of(image: Image.Image) -> Image.Image:
    """Return 255 where the page is darker than the paper around, so that shadows count for nothing.

    The long strokes of tables, frames and bar codes are left out.
    """
    gray = image.convert("L").reduce(math.ceil(max(image.size) / _LONGER_SIDE))
    paper = gray.reduce(4).filter(ImageFilter.BoxBlur(3)).resize(gray.size, Image.Resampling.NEAREST)
    letters = ink = ImageChops.subtract(paper, gray).point(lambda darkness: 255 * (darkness > _LEAST_CONTRAST))
    for block in ((_SHORTEST_RULE, 1), (1, _SHORTEST_RULE)):
        rules = ink.reduce(block).point(lambda mean: 255 * (mean == 255))
        whole = rules.resize((rules.width * block[0], rules.height * block[1]), Image.Resampling.NEAREST)
        letters = ImageChops.subtract(letters, whole)
    return letters


def _strokes_in_a_row(ink: Image.Image) -> float:
    starts = ImageChops.subtract(ink, ImageChops.offset(ink, 1, 0))
    return starts.histogram()[255] / sum(ink.getprojection()[1])


def _lines_in(ink: Image.Image) -> tuple[float, float]:
    """Return how plainly the ink forms lines across the page and down it, as the ratio of their edges to others."""
    ratios = [1.0]
    for factor in _COARSENESS:
        if min((level := ink.reduce(factor)).size) >= 4:
            ratios.append(_edges_in(level, 0, 1) / _edges_in(level, 1, 0))
    return max(ratios), 1 / min(ratios)


def _edges_in(level: Image.Image, right: int, down: int) -> int:
    steps = ImageChops.difference(level, ImageChops.offset(level, right, down)).histogram()
    return 1 + sum(count * step**2 for step, count in enumerate(steps))


def _upright_bias(ink: Image.Image) -> float:
    """Return a positive number if lines that run across look upright, and a negative one if upside down.

    More Latin letters rise above a line's core than hang below it, and lines fill a page from the left.
    """
    exact, strip_width = ink.crop(ink.getbbox()).convert("F"), math.ceil(ink.width / _STRIPS)
    strips = exact.reduce((strip_width, 1))
    means = array("f", strips.tobytes())
    above = below = 0.0
    for strip in range(strips.width):
        for has_ink, rows in groupby(means[strip :: strips.width], bool):
            if has_ink and len(line := list(rows)) in _LINE_HEIGHTS:
                half = max(line) / 2
                core = [row for row, mean in enumerate(line) if mean >= half]
                above, below = above + sum(line[: core[0]]), below + sum(line[core[-1] + 1 :])
    columns = array("f", exact.reduce((1, exact.height)).tobytes())
    middle = sum((place + 0.5) * mean for place, mean in enumerate(columns)) / sum(columns) / len(columns)
    return (above - below) / (above + below + 255 * _LEAST_INK / strip_width) + 2 * (1 - 2 * middle)
