"""Parsing and validation of the points that a user specifies on a radiograph, in pixels of the input image."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from numbers import Real

from spinemap.core.errors import SpineMapError
from spinemap.core.levels import Level

MAX_HIP_COUNT = 2
Point2D = tuple[float, float]
HipArgument = str | Iterable[str | Iterable[float]] | Iterable[float] | None
"""One or two points, each as (x, y) or as text such as `410,1820`. One text may hold both, as `410,1820 432,1826`."""
LevelArgument = str | Iterable[str] | Mapping[str, Sequence[float]] | Mapping[Level, Sequence[float]] | None
"""Texts such as `S1@410,1650`, or a mapping of levels to (x, y)."""


def parse_hip_centres(hip_centres: HipArgument, size_px: Sequence[int]) -> tuple[Point2D, ...]:
    """Parse `hip_centres`, and check that there are at most two and that they lie on an image of `size_px`."""
    entries = _split_entries(hip_centres)
    if entries and all(isinstance(entry, Real) for entry in entries):  # a single (x, y) pair
        entries = [entries]
    if len(entries) > MAX_HIP_COUNT:
        raise SpineMapError(f"Give one hip centre or two, each as X,Y in pixels; got {len(entries)}: {hip_centres}.")
    return tuple(parse_point(entry, "A hip centre", size_px) for entry in entries)


def parse_level_points(levels: LevelArgument, size_px: Sequence[int]) -> dict[Level, Point2D]:
    """Parse `levels`, and check that each level is given once and that its point lies on an image of `size_px`."""
    points: dict[Level, Point2D] = {}
    entries = levels.items() if isinstance(levels, Mapping) else map(_split_level_text, _split_entries(levels))
    for name, position in entries:
        level = Level.from_name(name)
        point = parse_point(position, f"The point of {level.name}", size_px)
        if points.setdefault(level, point) != point:
            raise SpineMapError(f"The level {level.name} is given twice, at different points.")
    return points


def format_level_points(points: Mapping[Level, Point2D]) -> tuple[str, ...]:
    """Format each of `points` as `NAME@X,Y`."""
    return tuple(f"{level.name}@{x:g},{y:g}" for level, (x, y) in points.items())


def _split_entries(argument: object) -> list[object]:
    """Return the items of `argument`, with each text split at semicolons and at spaces between two points."""
    entries: list[object] = []
    is_single = isinstance(argument, str) or not isinstance(argument, Iterable)
    for entry in () if argument is None else [argument] if is_single else argument:  # type: ignore[attr-defined]
        entries += re.findall(r"[^\s;]+", re.sub(r"\s*([,@])\s*", r"\1", entry)) if isinstance(entry, str) else [entry]
    return entries


def _split_level_text(text: object) -> tuple[str, str]:
    name, separator, position = str(text).partition("@")
    if not separator:
        raise SpineMapError(f"A level must have the form NAME@X,Y, such as S1@410,1650; got '{text}'.")
    return name, position


def parse_point(position: object, subject: str, size_px: Sequence[int]) -> Point2D:
    """Parse `position` as (x, y) on an image of `size_px`. `subject` names the point in error messages."""
    try:
        x, y = map(float, position.split(",") if isinstance(position, str) else position)  # type: ignore[call-overload]
        if not isfinite(x + y):
            raise ValueError(position)
    except (ValueError, TypeError):
        raise SpineMapError(f"{subject} must be X,Y in pixels, such as 410,1650; got '{position}'.") from None
    if not (0 <= x <= size_px[0] and 0 <= y <= size_px[1]):
        raise SpineMapError(
            f"{subject}, {x:g},{y:g}, lies outside the image of {size_px[0]} x {size_px[1]} pixels. "
            "X runs to the right and Y downwards, from the top-left corner."
        )
    return x, y
