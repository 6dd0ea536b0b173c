"""Detection of a lumbosacral transitional vertebra, by bone that is continuous from the last vertebra to the sacrum.

Rays run inferiorly through the last vertebra. A ray is bridged if it reaches the sacrum without leaving bone.
"""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from spinemap.core.interpolation import sample_at_points
from spinemap.ct.result import CtResult

RAY_SPACING_MM = 2.0
SAMPLE_SPACING_MM = 1.0
LATERAL_COORDINATES_MM = np.arange(-56, 57, RAY_SPACING_MM)
SUPERIOR_COORDINATES_MM = np.arange(14, -42, -SAMPLE_SPACING_MM)  # from the centre of the body
CENTRAL_EXTENT = 0.35  # in body widths and depths from the centre; excludes bridging osteophytes
LATERAL_MARGIN_MM = 5  # beyond the lateral wall; excludes osteophytes and the pedicle
POSTERIOR_MARGIN_MM = 10  # behind the posterior wall; includes the transverse process, but not the facet joint
MIN_BRIDGE_HU = 130  # above ligament and muscle
MIN_FUSED_DISC_HU = 220  # above the partial volume of a narrow disc between its endplates
# In the training cases, none of which is transitional, degenerate junctions reach 0.13 and 96 mm².
MIN_FUSED_DISC_FRACTION = 0.5
MIN_ALAR_BRIDGE_MM2 = 150
MIN_ABSENT_DISC_FRACTION = 0.9


@dataclass(frozen=True)
class SacralFusion:
    """The bony continuity between the last vertebra and the sacrum.

    Args:
        disc_fraction: The bridged fraction of the central part of the lower endplate.
        alar_area_mm2: The bridged area between a transverse process and the sacral ala, on the side where it is larger.
    """

    disc_fraction: float = 0
    alar_area_mm2: float = 0

    @property
    def is_fused(self) -> bool:
        """Return whether the body or a transverse process is continuous with the sacrum."""
        return self.disc_fraction >= MIN_FUSED_DISC_FRACTION or self.alar_area_mm2 >= MIN_ALAR_BRIDGE_MM2

    @property
    def is_complete(self) -> bool:
        """Return whether there is no disc, or only a remnant between a fused body and a fused transverse process."""
        has_alar_bridge = self.alar_area_mm2 >= MIN_ALAR_BRIDGE_MM2
        return self.disc_fraction >= (MIN_FUSED_DISC_FRACTION if has_alar_bridge else MIN_ABSENT_DISC_FRACTION)


def measure_sacral_fusion(result: CtResult, scan: sitk.Image | None, zoom: float = 1) -> SacralFusion:
    """Measure the continuity between the last vertebra and the sacrum of `result`.

    Args:
        result: The result. Without a sacrum or a fitted last body, no continuity is reported.
        scan: The CT volume, whose attenuation then defines bone. If None, bone is the union of the two masks.
        zoom: The factor that scales the patient to adult size.
    """
    vertebra = result.vertebrae[-1]
    shape = vertebra.body.shape
    if result.sacrum is None or shape is None:
        return SacralFusion()
    depth_mm, width_mm = zoom * shape.depth_mm, zoom * shape.width_mm
    left_mm, posterior_mm = np.meshgrid(
        LATERAL_COORDINATES_MM, np.arange(-depth_mm / 2, depth_mm / 2 + POSTERIOR_MARGIN_MM, RAY_SPACING_MM)
    )
    offsets_mm = np.stack(np.broadcast_arrays(left_mm[..., None], posterior_mm[..., None], SUPERIOR_COORDINATES_MM), -1)
    points_lps_mm = shape.center_lps_mm + offsets_mm @ shape.axes.T / zoom
    in_vertebra = sample_at_points(result.labels, points_lps_mm, order=0, fill_value=0) == vertebra.level.value
    is_below_vertebra = in_vertebra.any(axis=-1, keepdims=True) & ~_is_before_last(in_vertebra)
    in_sacrum = sample_at_points(result.sacrum, points_lps_mm, order=0, fill_value=0) > 0
    is_past_sacrum = np.logical_or.accumulate(is_below_vertebra & in_sacrum, axis=-1)
    in_gap, reaches_sacrum = is_below_vertebra & ~is_past_sacrum, is_past_sacrum[..., -1]
    is_central = np.hypot(left_mm / width_mm, posterior_mm / depth_mm) < CENTRAL_EXTENT
    side_contact_counts = np.zeros(2)
    if scan is None:
        # A boundary that was cut through the ala of a mask may be parallel to the rays.
        is_anterior = posterior_mm[:, 0] < depth_mm / 2
        side_contact_counts[:] = (
            np.sum(in_vertebra[is_anterior, 1:] & in_sacrum[is_anterior, :-1]),
            np.sum(in_vertebra[is_anterior, :-1] & in_sacrum[is_anterior, 1:]),
        )
        is_bridged = reaches_sacrum & ~in_gap.any(axis=-1)
    else:
        # The masks may overlap a narrow gap, so the samples next to it are tested too.
        is_tested = _shift_samples(is_below_vertebra, -1) & ~_shift_samples(is_past_sacrum, 3)
        hu = np.full(is_tested.shape, np.inf)
        hu[is_tested] = sample_at_points(scan, points_lps_mm[is_tested], order=1, fill_value=0)
        is_bridged = reaches_sacrum & (hu.min(axis=-1) > np.where(is_central, MIN_FUSED_DISC_HU, MIN_BRIDGE_HU))
    alar_counts = [np.sum(is_bridged[sign * left_mm > width_mm / 2 + LATERAL_MARGIN_MM]) for sign in (-1, 1)]
    alar_areas_mm2 = RAY_SPACING_MM * (RAY_SPACING_MM * np.array(alar_counts) + SAMPLE_SPACING_MM * side_contact_counts)
    return SacralFusion(float(is_bridged[is_central].mean()), float(alar_areas_mm2.max()))


def _is_before_last(mask: np.ndarray) -> np.ndarray:
    """Return the samples of each ray up to and including its last true sample in `mask`."""
    return np.logical_or.accumulate(mask[..., ::-1], axis=-1)[..., ::-1]


def _shift_samples(mask: np.ndarray, sample_count: int) -> np.ndarray:
    """Shift `mask` inferiorly along each ray by `sample_count`, repeating the end samples."""
    return mask.take(np.arange(mask.shape[-1]) - sample_count, axis=-1, mode="clip")
