"""The femoral heads of a CT result, which define the hip axis."""

from dataclasses import dataclass, field

import numpy as np

from spinemap.core.findings import Code, Finding
from spinemap.core.serialization import stored_as
from spinemap.ct.options import Point3D


@dataclass(frozen=True)
class FemoralHead:
    """One femoral head.

    Args:
        center_lps_mm: The centre of the head.
        error_mm: The standard error of each coordinate of the centre.
        radius_mm: The radius of the fitted sphere, or None if no sphere was fitted, as for a user's point.
    """

    center_lps_mm: Point3D = field(metadata=stored_as("centre"))
    error_mm: float = field(metadata=stored_as("error_mm"))
    radius_mm: float | None = field(default=None, metadata=stored_as("radius_mm"))


@dataclass(frozen=True)
class Hips:
    """The located femoral heads.

    Args:
        heads: Up to two heads, from the patient's right to the patient's left.
        reason: The finding that withholds the pelvic incidence while `heads` is incomplete.
    """

    heads: tuple[FemoralHead, ...] = ()
    reason: Finding = field(default_factory=Code.HIPS_NOT_LOCATED.create_finding)

    @property
    def is_complete(self) -> bool:
        """Return whether both heads are located."""
        return len(self.heads) == 2

    @property
    def centers_lps_mm(self) -> np.ndarray:
        """Return the centre of each head, indexed [head, LPS axis]."""
        return np.reshape([head.center_lps_mm for head in self.heads], (-1, 3))
