"""Worker jobs and their data types. Workers run without Slicer, so all arguments and results are picklable."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk

from spinemap.core.geometry import BoundingBox, get_ijk_to_lps, transform_points
from spinemap.core.result import Result
from spinemap.core.types import Modality
from spinemap.ct.result import CtResult
from spinemap.io.radiographs import XRAY_DICOM_TAGS
from spinemap.io.scan import Scan, get_tags, set_tags
from spinemap.modalities import get_modality_handler
from spinemap.xray.coordinates import to_single_slice_volume

if TYPE_CHECKING:
    from spinemap.ct.editing.state import EditState
    from spinemap.ct.segmentation.instances import VertebraInstances


@dataclass(frozen=True)
class SerializableImage:
    """An image for transfer between Slicer and a worker. Pickling a SimpleITK image would copy it several times.

    Args:
        voxels: The voxel array, indexed [k, j, i].
        ijk_to_lps: The 4x4 matrix from voxel indices to LPS coordinates in mm.
        tags: The DICOM tags that the measurements need.
    """

    voxels: np.ndarray
    ijk_to_lps: np.ndarray
    tags: dict[str, str]

    @classmethod
    def from_image(cls, image: sitk.Image) -> "SerializableImage":
        """Copy the SimpleITK `image`. A 2D radiograph becomes a single-slice volume."""
        volume = to_single_slice_volume(image)
        return cls(sitk.GetArrayFromImage(volume), get_ijk_to_lps(volume), extract_volume_tags(image))

    def to_image(self, bounding_box: BoundingBox | None = None) -> sitk.Image:
        """Convert to a SimpleITK image, cropped to `bounding_box` if one is given."""
        voxels, origin = self.voxels, self.ijk_to_lps[:3, 3]
        if bounding_box is not None:
            start, stop = bounding_box.compute_voxel_range(self.ijk_to_lps, voxels.shape[2::-1])
            voxels = voxels[tuple(map(slice, start[::-1], stop[::-1]))]
            origin = transform_points(self.ijk_to_lps, start)
        spacing = np.linalg.norm(self.ijk_to_lps[:3, :3], axis=0)
        image = sitk.GetImageFromArray(voxels, isVector=voxels.ndim > 3)
        image.SetOrigin(origin.tolist())
        image.SetSpacing(spacing.tolist())
        image.SetDirection((self.ijk_to_lps[:3, :3] / spacing).ravel().tolist())
        return set_tags(image, self.tags)


def extract_volume_tags(image: sitk.Image) -> dict[str, str]:
    """Return the DICOM tags of `image` that a volume node stores."""
    pixel_tags = {tag: image.GetMetaData(tag).strip() for tag in XRAY_DICOM_TAGS.values() if image.HasMetaDataKey(tag)}
    return get_tags(image) | pixel_tags


@dataclass(frozen=True)
class ResultSnapshot:
    """A result's state at one moment, which later edits in the scene do not affect.

    Args:
        kind: The result's modality.
        image: The image that the result was computed from.
        build_result: A function that builds the complete result from the image.
    """

    kind: Modality
    image: SerializableImage
    build_result: Callable[[sitk.Image], Result]

    @classmethod
    def from_result(cls, kind: Modality, image: SerializableImage, result: Result) -> "ResultSnapshot":
        """Create the snapshot of a `result` that is already complete."""
        return cls(kind, image, partial(_return_result, result))

    def write_files(
        self, output_directory: str | Path, overwrite: bool, reviewed: bool, **export_options: object
    ) -> str:
        """Write the result's files, and return a message on where a previous result was archived, if any.

        Args:
            output_directory: The directory to write to.
            overwrite: Whether to replace an existing result.
            reviewed: Whether to mark the result as reviewed.
            export_options: For CT, the keywords `export` and `series` of `write_ct_result`.
        """
        image = self.image.to_image()
        result = self.build_result(image).mark_reviewed() if reviewed else self.build_result(image)
        return get_modality_handler(self.kind).write_result(
            result, output_directory, image, overwrite=overwrite, by_hand=True, **export_options
        )


def _return_result(result: Result, image: sitk.Image) -> Result:
    return result


def build_edited_ct_result(
    edit_state: "EditState", instances: "VertebraInstances", matching_slices: tuple[int, ...], image: sitk.Image
) -> CtResult:
    """Build the result of `edit_state`, `instances` and `matching_slices` on the scan `image`, which has its tags."""
    from spinemap.ct.result_builder import build_result  # slow, and unused for radiographs

    return build_result(edit_state, instances, Scan.from_image(image), matching_slices=matching_slices)


def run_pipeline(kind: Modality, image: SerializableImage, **keywords: object) -> Result:
    """Run the pipeline of the modality `kind` on `image` with `keywords`, and return the cropped result."""
    return crop_result_labels(get_modality_handler(kind).run_pipeline(image.to_image(), **keywords))


def crop_result_labels(result: Result) -> Result:
    """Return `result` with a CT label map cropped to the region that the measurements need."""
    if isinstance(result, CtResult):
        from spinemap.ct.result_builder import compute_measurement_bounding_box  # slow, and unused for radiographs

        return replace(result, labels=compute_measurement_bounding_box(result.labels).crop_image(result.labels))
    return result
