"""Angles between two endplates that the user chooses with `--angle UPPER:LOWER`, and the names of their measures."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from spinemap.core.errors import SpineMapError
from spinemap.core.levels import Level

AngleArgument = str | Iterable[str | Sequence[str | Level]] | None
"""Angles as text such as `T5:T12 T12:L4`, or as a sequence of such texts or of (upper, lower) pairs."""

_MEASURE_NAME_PATTERN = re.compile(r"angle_([ctls]\d+)_([ctls]\d+)_\w+")
_LAST_KYPHOSIS_LEVEL = Level.L2  # the thoracolumbar junction, T10-L2, is conventionally reported as a kyphosis


class ChosenAngle(NamedTuple):
    """The angle between the superior endplate of `upper` and the inferior endplate of `lower`.

    C2 has only an inferior endplate and S1 only a superior endplate, so those are used for these levels.
    """

    upper: Level
    lower: Level

    @classmethod
    def from_measure_name(cls, name: str) -> "ChosenAngle | None":
        """Return the angle that has a measure called `name`, or None if there is none."""
        match = _MEASURE_NAME_PATTERN.fullmatch(name)
        if not match or not all(level_name.upper() in Level.__members__ for level_name in match.groups()):
            return None
        angle = cls(*map(Level.from_name, match.groups()))
        return angle if name in (angle.cobb_name, angle.side_name, angle.sagittal_name) else None

    def __str__(self) -> str:
        return f"{self.upper.name}:{self.lower.name}"

    @property
    def is_kyphosis(self) -> bool:
        """Return whether kyphosis is positive in the sagittal angle. Otherwise lordosis is."""
        return self.upper.is_thoracic and self.lower.index <= _LAST_KYPHOSIS_LEVEL.index

    @property
    def cobb_name(self) -> str:
        """Return the name of the unsigned coronal angle, such as `angle_t5_t12_cobb_deg`."""
        return self._format_name("cobb_deg")

    @property
    def side_name(self) -> str:
        """Return the name of the side of the coronal convexity, such as `angle_t5_t12_side`."""
        return self._format_name("side")

    @property
    def sagittal_name(self) -> str:
        """Return the name of the sagittal angle, such as `angle_t5_t12_kyphosis_deg` or `angle_l2_s1_lordosis_deg`."""
        return self._format_name("kyphosis_deg" if self.is_kyphosis else "lordosis_deg")

    def _format_name(self, suffix: str) -> str:
        return f"angle_{self.upper.name}_{self.lower.name}_{suffix}".lower()


def parse_chosen_angles(angles: AngleArgument) -> tuple[ChosenAngle, ...]:
    """Parse and validate `angles`, and return the distinct ones in craniocaudal order.

    >>> [str(angle) for angle in parse_chosen_angles("t12:l4; T5:T12")]
    ['T5:T12', 'T12:L4']
    """
    pairs: list[Sequence[str | Level]] = []
    for entry in [angles] if isinstance(angles, str) else angles or ():
        if isinstance(entry, str):
            pairs += [text.split(":") for text in re.findall(r"[^\s,;]+", re.sub(r"\s*:\s*", ":", entry))]
        else:
            pairs.append(entry if isinstance(entry, Sequence) else [entry])
    return sort_chosen_angles(map(_parse_level_pair, pairs))


def normalize_chosen_angles(angles: AngleArgument) -> tuple[str, ...]:
    """Validate `angles`, and return them in the form that the options of a result store, such as `("T5:T12",)`."""
    return tuple(map(str, parse_chosen_angles(angles)))


def sort_chosen_angles(angles: Iterable[ChosenAngle]) -> tuple[ChosenAngle, ...]:
    """Return the distinct `angles` in craniocaudal order."""
    return tuple(sorted(set(angles), key=lambda angle: (angle.upper.index, angle.lower.index)))


def _parse_level_pair(pair: Sequence[str | Level]) -> ChosenAngle:
    names = [level.name if isinstance(level, Level) else str(level) for level in pair]
    text = ":".join(names)
    if len(names) != 2 or not all(names):
        raise SpineMapError(f"angle must be two levels as UPPER:LOWER, such as T10:L2; got '{text}'.")
    upper, lower = map(Level.from_name, names)
    if upper is Level.C1:
        raise SpineMapError(f"angle '{text}' cannot be measured, because C1 has no endplates. Start at C2 or below.")
    if upper.index > lower.index:
        raise SpineMapError(f"angle '{text}' must name the upper level first: {lower.name}:{upper.name}.")
    if upper is lower and upper in (Level.C2, Level.S1):
        raise SpineMapError(f"angle '{text}' cannot be measured, because {upper.name} has only one endplate.")
    return ChosenAngle(upper, lower)
