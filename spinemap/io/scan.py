"""The in-memory types of a scan and of an input mask.

SimpleITK filters drop metadata tags, so these types hold the metadata beside the image. Tags are used only where a
SimpleITK image is required: in the public functions and in Slicer's volume nodes. No value identifies the patient.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from typing import Any

import SimpleITK as sitk

from spinemap.core.geometry import ImageGeometry
from spinemap.core.levels import Level
from spinemap.io.image_types import find_density_kernel, find_derived_image_type, find_non_hounsfield_unit

# The keys are stored in saved Slicer scenes.
ACQUISITION_TAGS = {
    "KVP": "0018|0060",
    "ConvolutionKernel": "0018|1210",
    "SliceThickness": "0018|0050",
    "ContrastBolusAgent": "0018|0010",
    "ContrastBolusRoute": "0018|1040",
    "RescaleType": "0028|1054",
    "ImageType": "0008|0008",
}
DERIVED_IMAGE_TYPE_TAG = "spinemap_described_as"
_TRANSFORM_MISMATCH_TAG = "spinemap_transforms"
_SOURCE_GEOMETRY_TAG = "spinemap_input_grid"  # the fields of an `ImageGeometry`, as a JSON array
_SLICE_GAPS_TAG = "spinemap_gaps"
_ONLY_VERTEBRAE_TAG = "spinemap_only_vertebrae"
_SEGMENT_LEVELS_TAG = "spinemap_label_levels"  # such as "1=T12 2=L1"
_TAG_BY_NUMBER_FIELD = {
    "kvp": ACQUISITION_TAGS["KVP"],
    "slice_thickness_mm": ACQUISITION_TAGS["SliceThickness"],
    "removed_shear_deg": "spinemap_tilt",
}
_TAG_BY_TEXT_FIELD = {
    "kernel": ACQUISITION_TAGS["ConvolutionKernel"],
    "contrast_agent": ACQUISITION_TAGS["ContrastBolusAgent"],
    "contrast_route": ACQUISITION_TAGS["ContrastBolusRoute"],
    "rescale_type": ACQUISITION_TAGS["RescaleType"],
    "image_type": ACQUISITION_TAGS["ImageType"],
    "derived_image_type": DERIVED_IMAGE_TYPE_TAG,
    "series_key": "spinemap_series",
    "transform_mismatch": _TRANSFORM_MISMATCH_TAG,
}
_KNOWN_TAGS = (
    *_TAG_BY_NUMBER_FIELD.values(),
    *_TAG_BY_TEXT_FIELD.values(),
    _SLICE_GAPS_TAG,
    _ONLY_VERTEBRAE_TAG,
    _SEGMENT_LEVELS_TAG,
    _SOURCE_GEOMETRY_TAG,
)

_SLICE_GAPS_PATTERN = re.compile(r"([\d.]+) to ([\d.]+) mm")


@dataclass(frozen=True, kw_only=True)
class ScanMetadata:
    """The acquisition parameters of a scan and the corrections made on reading. An unknown value is None or "".

    Args:
        kvp: The tube voltage, in kV.
        kernel: The reconstruction kernel.
        slice_thickness_mm: The nominal slice thickness.
        contrast_agent: The value of ContrastBolusAgent.
        contrast_route: The value of ContrastBolusRoute.
        rescale_type: The value of RescaleType, which is the unit of the voxel values.
        image_type: The values of ImageType, joined by backslashes.
        derived_image_type: The type of spectral image or projection that the other attributes indicate.
        series_key: The key of the DICOM series.
        slice_gap_range_mm: The smallest and largest gap between the source slices, if the gaps are non-uniform.
        removed_shear_deg: The shear, such as gantry tilt, that was removed by resampling.
        transform_mismatch: The description of an inconsistency in the NIfTI header.
    """

    kvp: float | None = None
    kernel: str = ""
    slice_thickness_mm: float | None = None
    contrast_agent: str = ""
    contrast_route: str = ""
    rescale_type: str = ""
    image_type: str = ""
    derived_image_type: str = ""
    series_key: str = ""
    slice_gap_range_mm: tuple[float, float] | None = None
    removed_shear_deg: float | None = None
    transform_mismatch: str = ""

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> "ScanMetadata":
        """Parse `tags`, ignoring unknown keys and malformed numbers."""
        values: dict[str, Any] = {name: tags.get(tag, "").strip() for name, tag in _TAG_BY_TEXT_FIELD.items()}
        for name, tag in _TAG_BY_NUMBER_FIELD.items():
            with suppress(KeyError, ValueError):
                values[name] = float(tags[tag])
        if match := _SLICE_GAPS_PATTERN.fullmatch(tags.get(_SLICE_GAPS_TAG, "")):
            values["slice_gap_range_mm"] = float(match[1]), float(match[2])
        return cls(**values)

    def to_tags(self) -> dict[str, str]:
        """Return the known values as the tags that `from_tags` parses."""
        tags = {tag: getattr(self, name) for name, tag in _TAG_BY_TEXT_FIELD.items()}
        numbers = {tag: getattr(self, name) for name, tag in _TAG_BY_NUMBER_FIELD.items()}
        tags |= {tag: str(number).removesuffix(".0") for tag, number in numbers.items() if number is not None}
        tags[_SLICE_GAPS_TAG] = self.format_slice_gaps()
        return {tag: text for tag, text in tags.items() if text}

    def format_slice_gaps(self) -> str:
        """Return `slice_gap_range_mm` as text such as "1 to 3 mm", or "" if the gaps are uniform."""
        return "{:.3g} to {:.3g} mm".format(*self.slice_gap_range_mm) if self.slice_gap_range_mm else ""

    @property
    def non_hounsfield_type(self) -> str:
        """Return the derived image type or the unit, or "" if the metadata indicates conventional HU."""
        return (
            self.derived_image_type
            or find_derived_image_type(self.image_type)
            or find_density_kernel(self.kernel)
            or find_non_hounsfield_unit(self.rescale_type)
        )


@dataclass(frozen=True, eq=False)
class Scan:
    """An image with its metadata. Use `dataclasses.replace` to keep the metadata with a filtered image.

    Args:
        image: The voxels and their geometry.
        metadata: The acquisition parameters and the corrections made on reading.
        source_geometry: The geometry of the full-size input if `image` was downsampled or cropped from one, and
            otherwise None.
    """

    image: sitk.Image
    metadata: ScanMetadata = ScanMetadata()
    source_geometry: ImageGeometry | None = None

    @classmethod
    def from_image(cls, image: sitk.Image) -> "Scan":
        """Create a scan from `image` and its tags, without copying the voxels."""
        tags = get_tags(image)
        return cls(image, ScanMetadata.from_tags(tags), _parse_source_geometry(tags))

    def to_image(self) -> sitk.Image:
        """Set the tags that `from_image` parses on `image`, in place to avoid a copy of the voxels, and return it."""
        tags = self.metadata.to_tags()
        if self.source_geometry:
            tags[_SOURCE_GEOMETRY_TAG] = json.dumps(astuple(self.source_geometry))
        return set_tags(self.image, tags)


@dataclass(frozen=True, eq=False)
class InputMask:
    """A user's segmentation with the information from its header.

    Args:
        image: A label map or a probability map.
        segment_levels: The level of each label value whose segment is named after a level.
        has_only_vertebrae: Whether the segment names confirm that every label is vertebral.
        transform_mismatch: The description of an inconsistency in the NIfTI header, or "".
        source_geometry: The geometry of the full-size input if `image` was cropped from one, and otherwise None.
    """

    image: sitk.Image
    segment_levels: Mapping[int, Level] = field(default_factory=dict)
    has_only_vertebrae: bool = False
    transform_mismatch: str = ""
    source_geometry: ImageGeometry | None = None

    @classmethod
    def from_image(cls, image: sitk.Image) -> "InputMask":
        """Create a mask from `image` and its tags, without copying the voxels."""
        tags = get_tags(image)
        pairs = (entry.split("=") for entry in tags.get(_SEGMENT_LEVELS_TAG, "").split())
        segment_levels = {int(value): Level[name] for value, name in pairs}
        mismatch = tags.get(_TRANSFORM_MISMATCH_TAG, "")
        return cls(image, segment_levels, _ONLY_VERTEBRAE_TAG in tags, mismatch, _parse_source_geometry(tags))

    def to_image(self) -> sitk.Image:
        """Set the tags that `from_image` parses on `image`, in place to avoid a copy of the voxels, and return it."""
        tags = {
            _SEGMENT_LEVELS_TAG: " ".join(f"{value}={level.name}" for value, level in self.segment_levels.items()),
            _ONLY_VERTEBRAE_TAG: "yes" if self.has_only_vertebrae else "",
            _TRANSFORM_MISMATCH_TAG: self.transform_mismatch,
            _SOURCE_GEOMETRY_TAG: json.dumps(astuple(self.source_geometry)) if self.source_geometry else "",
        }
        return set_tags(self.image, {tag: text for tag, text in tags.items() if text})


def _parse_source_geometry(tags: Mapping[str, str]) -> ImageGeometry | None:
    geometry_json = tags.get(_SOURCE_GEOMETRY_TAG)
    return ImageGeometry(*map(tuple, json.loads(geometry_json))) if geometry_json else None


def get_tags(image: sitk.Image) -> dict[str, str]:
    """Return the tags of `image` that `Scan` and `InputMask` use."""
    return {tag: image.GetMetaData(tag).strip() for tag in _KNOWN_TAGS if image.HasMetaDataKey(tag)}


def set_tags(image: sitk.Image, tags: Mapping[str, str]) -> sitk.Image:
    """Set `tags` on `image` in place and return `image`."""
    for tag, text in tags.items():
        image.SetMetaData(tag, text.encode(errors="replace").decode())  # SimpleITK rejects surrogate characters
    return image
