"""The user's options for the CT pipeline, with their parsing and validation."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import isfinite
from typing import Any

from spinemap.core.chosen_angles import normalize_chosen_angles
from spinemap.core.errors import SpineMapError
from spinemap.core.levels import VERTEBRA_LEVELS, Level, VertebraCounts
from spinemap.core.serialization import from_stored, stored_as, to_stored

THORACIC_COUNTS = (11, 12, 13)  # supported numbers of thoracic vertebrae
LUMBAR_COUNTS = (4, 5, 6)  # supported numbers of lumbar vertebrae
Point3D = tuple[float, float, float]


class CtMethod(StrEnum):
    """The method that separates the spine into vertebrae."""

    NETWORK = "network"
    KMEANS = "kmeans"


@dataclass(frozen=True)
class LevelConstraint:
    """A user-specified `level` for the vertebra that contains `point_lps_mm`."""

    level: Level
    point_lps_mm: Point3D

    @classmethod
    def from_text(cls, text: str) -> "LevelConstraint":
        """Parse `text` of the form `NAME@L,P,S`, such as `L1@-3.5,40,-210`."""
        name, _, position = text.partition("@")
        try:
            left, posterior, superior = (float(coordinate) for coordinate in position.split(","))
            if not isfinite(left + posterior + superior):
                raise ValueError(position)
        except ValueError:
            raise SpineMapError(
                f"A level must have the form NAME@L,P,S, such as L1@-3.5,40,-210, got '{text}'."
            ) from None
        return cls(Level.from_name(name), (left, posterior, superior))

    def __str__(self) -> str:
        position = ",".join(f"{coordinate_mm:g}" for coordinate_mm in self.point_lps_mm)
        return f"{self.level.name}@{position}"


def parse_level_constraints(levels: Iterable[LevelConstraint | str] | str | None) -> tuple[LevelConstraint, ...]:
    """Parse `levels`: constraints, texts of the form `NAME@L,P,S`, or several in one text, between spaces or `;`."""
    entries = filter(None, re.split(r"[\s;]+(?=[A-Za-z])", levels.strip())) if isinstance(levels, str) else levels or ()
    return tuple(LevelConstraint.from_text(entry) if isinstance(entry, str) else entry for entry in entries)


def parse_bmd_calibration(calibration: str | Sequence[float] | None) -> tuple[float, float] | None:
    """Return the slope and intercept of `calibration`, given as two numbers or as text such as `0.8,-2.5`."""
    if calibration is None:
        return None
    try:
        slope, intercept = map(float, calibration.split(",") if isinstance(calibration, str) else calibration)
    except (ValueError, TypeError):
        raise SpineMapError(f"hu_to_bmd must be SLOPE,INTERCEPT, such as 0.8,-2.5, got '{calibration}'.") from None
    if not (slope > 0 and isfinite(slope + intercept)):
        raise SpineMapError(
            f"hu_to_bmd must have a finite slope above 0 and a finite intercept, got {slope:g},{intercept:g}."
        )
    return slope, intercept


@dataclass(frozen=True)
class CtOptions:
    """The validated keyword arguments of `segment_ct` that affect the result."""

    method: CtMethod = field(default=CtMethod.NETWORK, metadata=stored_as("method"))
    top: Level | None = field(default=None, metadata=stored_as("top"))
    level_constraints: tuple[LevelConstraint, ...] = field(default=(), metadata=stored_as("pins"))
    thoracic: int | None = field(default=None, metadata=stored_as("thoracic"))
    lumbar: int | None = field(default=None, metadata=stored_as("lumbar"))
    count: int | None = field(default=None, metadata=stored_as("count"))
    slice: int | None = field(default=None, metadata=stored_as("slice"))
    inertia: bool = field(default=False, metadata=stored_as("inertia"))
    hu_to_bmd: tuple[float, float] | None = field(default=None, metadata=stored_as("hu_to_bmd"))
    keep_labels: bool = field(default=False, metadata=stored_as("keep_labels"))
    angles: tuple[str, ...] = field(default=(), metadata=stored_as("angles"))

    def __post_init__(self) -> None:
        if self.top is Level.S1:
            raise SpineMapError("top must be a vertebra above the sacrum, not S1.")
        if self.thoracic not in (None, *THORACIC_COUNTS):
            raise SpineMapError(f"thoracic must be 11, 12 or 13, got {self.thoracic!r}.")
        if self.lumbar not in (None, *LUMBAR_COUNTS):
            raise SpineMapError(f"lumbar must be 4, 5 or 6, got {self.lumbar!r}.")
        if self.method is CtMethod.KMEANS:
            if self.keep_labels:
                raise SpineMapError(
                    "keep_labels cannot be combined with the kmeans method, which segments the mask again."
                )
            if self.count is None or self.top is None:
                raise SpineMapError("The kmeans method needs the count of vertebrae (count) and the top level (top).")
            if not 1 <= self.count <= len(VERTEBRA_LEVELS):
                raise SpineMapError(f"count must be from 1 to {len(VERTEBRA_LEVELS)}, got {self.count}.")
        elif self.count is not None or self.slice is not None or self.inertia:
            raise SpineMapError(
                f"The count, slice and inertia options belong to the kmeans method, but method is '{self.method}'."
            )

    @property
    def counts(self) -> VertebraCounts:
        """Return the user-specified numbers of thoracic and lumbar vertebrae."""
        return VertebraCounts(self.thoracic, self.lumbar)

    def to_json(self) -> dict[str, Any]:
        """Return the options in the form stored in result.json and in saved scenes."""
        return to_stored(self) | {"top": self.top and self.top.name, "pins": list(map(str, self.level_constraints))}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "CtOptions":
        """Create options from `content` in the form that `to_json` returns."""
        parsed_values: dict[str, Any] = {
            "method": CtMethod(content["method"]),
            "top": content["top"] and Level[content["top"]],
            "pins": tuple(map(LevelConstraint.from_text, content["pins"])),
            "hu_to_bmd": parse_bmd_calibration(content.get("hu_to_bmd")),
            "angles": normalize_chosen_angles(content.get("angles")),
        }
        return from_stored(cls, content | parsed_values)
