"""Training targets of the X-ray networks, computed from the bodies in a patch."""

import numpy as np
import torch

from spinemap.core.levels import Level, get_standard_level
from spinemap.training.trainable import Batch
from spinemap.training.xray.example import XrayExample
from spinemap.training.xray.spatial_augmentation import compute_pixel_centers
from spinemap.training.xray.specs import DETECTOR_LEVELS, DETECTOR_SPEC
from spinemap.xray.geometry import MIRRORED_CORNER_ORDER

BODY_SLOT_COUNT = 34  # maximum number of bodies per patch, including extrapolated bodies
HEATMAP_SIGMA_BODY_SIZES = 0.2
ASSIGNMENT_SIGMA_BODY_SIZES = 0.3
MIN_BODY_SIZE_PX = 11  # the heatmap peak of a smaller body would fall between output pixels
MAX_EXTRAPOLATED_BODY_COUNT = 7
EXTRAPOLATED_LEVEL_WEIGHT = 0.3
UNKNOWN_LEVEL_INDEX = -1
VERTICAL_FLIP_CORNER_ORDER = [3, 2, 1, 0]  # swaps the two endplates


def encode_body_slots(example: XrayExample, corners: np.ndarray, visible_mask: np.ndarray) -> dict[str, np.ndarray]:
    """Encode the bodies of `example` in fixed-size arrays, given their `corners` and `visible_mask` in a patch.

    The spine continues beyond the labelled bodies, so further bodies are extrapolated at both ends. Extrapolated bodies
    are neither foreground nor background, and the nearest two provide level targets.
    """
    slots = {
        "corners": np.zeros((BODY_SLOT_COUNT, 4, 2)),
        "placed": np.zeros((BODY_SLOT_COUNT, 4)),
        "level": np.full(BODY_SLOT_COUNT, UNKNOWN_LEVEL_INDEX),
        **{name: np.zeros(BODY_SLOT_COUNT) for name in ("seen", "vote", "unknown_sizes")},
    }
    slot_count = len(corners)
    if not slot_count:
        return slots
    level_indices = np.array(
        [DETECTOR_LEVELS.index(get_standard_level(level)) if level else UNKNOWN_LEVEL_INDEX for level in example.levels]
    )
    slots["corners"][:slot_count] = corners
    slots["placed"][:slot_count] = example.exact_corner_mask
    slots["level"][:slot_count] = level_indices
    slots["seen"][:slot_count] = visible_mask
    slots["vote"][:slot_count] = visible_mask * (level_indices != UNKNOWN_LEVEL_INDEX)

    for end_index, direction, last_level in ((0, -1, Level.C2), (slot_count - 1, 1, Level.S1)):
        if example.levels[end_index] is last_level or not visible_mask[end_index]:
            continue
        step = corners[end_index].mean(axis=0) - corners[end_index - direction].mean(axis=0)
        for distance in range(1, MAX_EXTRAPOLATED_BODY_COUNT + 1):
            level_index = level_indices[end_index] + direction * distance
            if slot_count == BODY_SLOT_COUNT or (
                example.levels[end_index] and not 0 <= level_index < len(DETECTOR_LEVELS)
            ):
                break
            slots["corners"][slot_count] = corners[end_index] + distance * step
            slots["unknown_sizes"][slot_count] = 0.45 + 0.2 * distance
            if example.levels[end_index] and distance <= 2:
                slots["level"][slot_count] = level_index
                slots["vote"][slot_count] = EXTRAPOLATED_LEVEL_WEIGHT / distance
            slot_count += 1
    return slots


def compute_listhesis_targets(corners: torch.Tensor) -> torch.Tensor:
    """Return the listhesis, as a fraction of the caudal endplate, from the `corners` of a body and of the body below.

    It is the distance along that endplate from the posterior wall line of the caudal body, as in `measure_lateral`.
    """
    points = torch.view_as_complex(corners.contiguous())
    offset, wall = ((points[:, index] - points[:, 5]) / (points[:, 4] - points[:, 5]) for index in (2, 6))
    facing_sign = wall.imag.sign()
    return offset.real - facing_sign * offset.imag * wall.real / wall.imag.abs().clamp(min=0.1)


def build_detector_targets(corners: torch.Tensor, batch: Batch, maps: torch.Tensor) -> Batch:
    """Return the targets for each output pixel of `maps`, from the warped `corners` of the body slots of `batch`."""
    output_centers_px = compute_pixel_centers(maps).flatten(0, 1) * DETECTOR_SPEC.output_stride
    widths, heights = (
        (corners - corners[:, :, corner_order]).norm(dim=3).mean(dim=2)
        for corner_order in (MIRRORED_CORNER_ORDER, VERTICAL_FLIP_CORNER_ORDER)
    )
    sizes = (widths * heights).sqrt().clamp(min=MIN_BODY_SIZE_PX)
    distances = (output_centers_px - corners.mean(dim=2)[:, :, None]).norm(dim=3) / sizes[..., None]

    visible = batch["seen"][..., None]
    heatmap = (visible * (-0.5 * (distances / HEATMAP_SIGMA_BODY_SIZES).square()).exp()).amax(dim=1)
    proximity = (-0.5 * (distances / ASSIGNMENT_SIGMA_BODY_SIZES).square()).exp()
    visible_proximity = (visible * proximity).amax(dim=1)
    unknown = (distances < batch["unknown_sizes"][..., None]).any(dim=1)
    assigned_proximity, assigned_slot = (proximity * (visible + batch["vote"][..., None] > 0)).max(dim=1)
    patch_index = torch.arange(len(assigned_slot), device=assigned_slot.device)[:, None]
    assigned_visible = batch["seen"][patch_index, assigned_slot]
    return {
        "heat": heatmap,
        "known": (~unknown | (visible_proximity > 0.3)).float(),
        "level": batch["level"][patch_index, assigned_slot].clamp(min=0).long(),
        "level_weight": batch["vote"][patch_index, assigned_slot] * assigned_proximity,
        "offsets": (corners[patch_index, assigned_slot] - output_centers_px[:, None]) / DETECTOR_SPEC.body_width_px,
        "offset_weight": (assigned_visible * assigned_proximity.square())[..., None]
        * (batch["placed"][patch_index, assigned_slot] + 0.1),
        "size": sizes[patch_index, assigned_slot] / DETECTOR_SPEC.body_width_px,
        "near": visible_proximity,
    }
