"""Removal of Schmorl's nodes from sampled endplates, so that a focal defect does not count as a loss of height."""

import numpy as np
import scipy

# A third of the body's width and depth, on the sampling grid of `body_fitting`. A wider defect may be a fracture.
NODE_FOOTPRINT = np.hypot(*np.ogrid[-1:1:5j, -1:1:7j]) <= 1.13
# A defect is kept up to the first depth and removed from the second, because the closing also lifts a concave endplate.
NODE_DEPTH_RANGE_MM = (2.5, 4.0)


def fill_schmorl_nodes(distances_mm: np.ndarray) -> np.ndarray:
    """Return `distances_mm` with each deep defect filled that is narrower than `NODE_FOOTPRINT`.

    `distances_mm` holds the distance from the body's centre, indexed [endplate, lateral, anteroposterior].
    """
    rows, columns = np.array(NODE_FOOTPRINT.shape) // 2
    # Padding keeps a sloping endplate unchanged at the border.
    padded_mm = np.pad(distances_mm, ((0, 0), (rows, rows), (columns, columns)), "edge")
    closed_mm = scipy.ndimage.grey_closing(padded_mm, footprint=NODE_FOOTPRINT[None], mode="nearest")
    depths_mm = closed_mm[:, rows:-rows, columns:-columns] - distances_mm
    return distances_mm + depths_mm * np.interp(depths_mm, NODE_DEPTH_RANGE_MM, (0, 1))
