"""The source series that DICOM exports reference, and the attributes that all such exports share.

DICOM exports are the only SpineMap outputs that contain patient identifiers. Source attributes that an anonymiser has
removed or corrupted are repaired first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, LegacyConvertedEnhancedCTImageStorage, generate_uid
from pydicom.valuerep import DA, TM, DSfloat, validate_value

from spinemap.core.errors import SpineMapError
from spinemap.core.geometry import BoundingBox, compute_box_corners, transform_points
from spinemap.core.version import __version__
from spinemap.io.dicom.headers import DicomFrame, DicomSeries, read_frames
from spinemap.io.dicom.series import select_series

_PATIENT_AND_STUDY_GROUPS = 0x0008, 0x0010, 0x0012, 0x0032, 0x0038
_EXTRA_COPIED_KEYWORDS = "StudyID", "PositionReferenceIndicator", "LossyImageCompression"
# Type 2 attributes must be present but may be empty.
_TYPE_2_KEYWORDS = "PatientID PatientName PatientBirthDate PatientSex StudyID StudyDate StudyTime AccessionNumber"
_SHARED_UID_KEYWORDS = "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"
_MULTI_FRAME_SOP_CLASSES = EnhancedCTImageStorage, LegacyConvertedEnhancedCTImageStorage
_DATE_TIME_TYPES_BY_VR = {"DA": DA, "TM": TM}
_PATIENT_SEX_CODES = "M", "F", "O"

PRODUCT_NAME = "SpineMap"
UTF8_CHARACTER_SET = "ISO_IR 192"


class LabelSection(NamedTuple):
    """The part of one source slice that a label map covers.

    Args:
        frame_index: The index of the slice in `ExportSource.frames`.
        start_px: The column and row of the first pixel of `labels` in the slice.
        labels: The label values, indexed [row, column].
        pixel_to_lps: The 4x4 affine matrix from (column, row, 0) in `labels` to LPS millimetres.
    """

    frame_index: int
    start_px: np.ndarray
    labels: np.ndarray
    pixel_to_lps: np.ndarray


@dataclass(frozen=True)
class ExportSource:
    """A series prepared for reference. Exports of one result share it, so that they share any generated UID.

    Args:
        series: The indexed series.
        frames: One slice for each position.
        datasets: A repaired header for each of `frames`, or a single header if they are in one multi-frame file.
    """

    series: DicomSeries
    frames: Sequence[DicomFrame]
    datasets: Sequence[Dataset]

    @classmethod
    def from_path(cls, path: Path, series_id: str = "") -> "ExportSource":
        """Read and repair the headers of the series `series_id` at `path`. One slice stands for its whole series."""
        if path.is_file() and len(slices := read_frames(path)) == 1:
            path, series_id = path.parent, series_id or slices[0][0].uid
        series = select_series(path, series_id or None)
        frames = list({frame.position_lps_mm: frame for frame in series.frames}.values())
        if len({frame.file_path for frame in frames}) == 1:
            frames.sort(key=lambda frame: frame.frame_index)
        return cls(series, frames, _build_source_datasets(series, frames))

    def create_image_reference(self, frame_index: int | None = None) -> Dataset:
        """Create a sequence item that references the slice `frame_index`, or the whole first file if it is None."""
        is_multi_frame = len(self.datasets) == 1
        dataset = self.datasets[0 if is_multi_frame else frame_index or 0]
        reference = create_dataset(
            ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=dataset.SOPInstanceUID
        )
        if is_multi_frame and frame_index is not None:
            reference.ReferencedFrameNumber = self.frames[frame_index].frame_index + 1
        return reference

    def iter_label_sections(self, labels: sitk.Image) -> Iterator[LabelSection]:
        """Yield the nearest-neighbour samples of `labels` on each slice that contains a label.

        Raises:
            SpineMapError: If no slice contains a label.
        """
        box, series, has_overlap = BoundingBox.from_mask(labels), self.series, False
        axes = np.c_[series.orientation[:3], series.orientation[3:], series.normal]
        spacing_mm = *series.pixel_spacing_mm, 1.0
        corner_positions_mm = compute_box_corners(box.min_lps_mm, box.max_lps_mm) @ series.normal
        for frame_index, frame in enumerate(self.frames):
            if not corner_positions_mm.min() <= axes[:, 2] @ frame.position_lps_mm <= corner_positions_mm.max():
                continue
            pixel_to_lps = np.vstack([np.c_[axes * spacing_mm, frame.position_lps_mm], (0, 0, 0, 1)])
            start, stop = box.compute_voxel_range(pixel_to_lps, (*series.size_px, 1))
            pixel_to_lps[:3, 3] = transform_points(pixel_to_lps, start)
            grid = pixel_to_lps[:3, 3].tolist(), spacing_mm, axes.ravel().tolist()
            section = sitk.Resample(labels, (stop - start).tolist(), sitk.Transform(), sitk.sitkNearestNeighbor, *grid)
            if (values := sitk.GetArrayFromImage(section)[0]).any():
                has_overlap = True
                yield LabelSection(frame_index, start[:2], values, pixel_to_lps)
        if not has_overlap:
            raise SpineMapError(f"The result does not overlap the series of {self.frames[0].file_path}.")


def create_instance_keywords(series_number: int, content_name: str) -> dict[str, Any]:
    """Create highdicom's keywords for the only instance of a new series with `series_number` and `content_name`."""
    return {
        "series_instance_uid": generate_uid(),
        "series_number": series_number,
        "series_description": f"{content_name}, for research",
        "sop_instance_uid": generate_uid(),
        "instance_number": 1,
        "manufacturer": PRODUCT_NAME,
        "manufacturer_model_name": PRODUCT_NAME,
        "software_versions": __version__,
        "device_serial_number": "0",
    }


def save_instance(instance: Dataset, path: Path) -> None:
    """Write `instance` to `path`, with its text encoded as UTF-8."""
    instance.SpecificCharacterSet = UTF8_CHARACTER_SET
    instance.save_as(path)


def _build_source_datasets(series: DicomSeries, frames: Sequence[DicomFrame]) -> list[Dataset]:
    """Build a source image dataset for each file of `frames`, with the geometry of `series`."""
    header = _read_header(frames[0])
    shared_tags = _copy_patient_and_study_tags(header)
    shared_tags.Modality = "CT"
    shared_tags.Columns, shared_tags.Rows = series.size_px
    orientation = create_dataset(ImageOrientationPatient=_to_decimal_strings(series.orientation))
    step_mm = np.median(np.diff(np.unique(series.slice_positions_mm)))
    pixel_measures = create_dataset(
        PixelSpacing=_to_decimal_strings(series.pixel_spacing_mm[::-1]), SliceThickness=_to_decimal_strings([step_mm])
    )
    positions = [create_dataset(ImagePositionPatient=_to_decimal_strings(frame.position_lps_mm)) for frame in frames]
    if len({frame.file_path for frame in frames}) == 1:
        sop_class = header.get("SOPClassUID")
        sop_class = sop_class if sop_class in _MULTI_FRAME_SOP_CLASSES else EnhancedCTImageStorage
        source = _build_source_dataset(frames[0], sop_class, shared_tags)
        source.NumberOfFrames = len(frames)
        source.SharedFunctionalGroupsSequence = [
            create_dataset(PlaneOrientationSequence=[orientation], PixelMeasuresSequence=[pixel_measures])
        ]
        source.PerFrameFunctionalGroupsSequence = [
            create_dataset(PlanePositionSequence=[position]) for position in positions
        ]
        return [source]
    return [
        _build_source_dataset(frame, CTImageStorage, shared_tags, orientation, pixel_measures, position)
        for frame, position in zip(frames, positions, strict=True)
    ]


def _build_source_dataset(frame: DicomFrame, sop_class: str, *parts: Dataset) -> Dataset:
    source = Dataset()
    for part in parts:
        source.update(part)
    source.SOPClassUID, source.SOPInstanceUID = sop_class, _get_instance_uid(frame)
    return source


def _read_header(frame: DicomFrame) -> Dataset:
    return pydicom.dcmread(frame.file_path, stop_before_pixels=True, force=True)


def _get_instance_uid(frame: DicomFrame) -> str:
    """Return the SOP Instance UID of `frame`. A generated UID would reference an image that does not exist."""
    uid = frame.sop_instance_uid or _read_header(frame).file_meta.get("MediaStorageSOPInstanceUID")
    if not uid:
        raise SpineMapError("The slices have no SOPInstanceUID, so a DICOM export cannot refer to them.")
    return uid


def _copy_patient_and_study_tags(header: Dataset) -> Dataset:
    """Copy the valid patient and study attributes of `header`. Malformed UIDs are kept: they link to the source."""
    dataset = Dataset()
    tags_to_copy = [tag for tag in header.keys() if tag.group in _PATIENT_AND_STUDY_GROUPS]  # noqa: SIM118
    tags_to_copy += [pydicom.tag.Tag(keyword) for keyword in _EXTRA_COPIED_KEYWORDS if keyword in header]
    for tag in tags_to_copy:
        if not pydicom.datadict.keyword_for_tag(tag).startswith("SOP") and _is_valid_element(header, tag):
            dataset[tag] = header[tag]
    dataset.SpecificCharacterSet = UTF8_CHARACTER_SET  # pydicom has already decoded the values
    for keyword in _TYPE_2_KEYWORDS.split():
        dataset.setdefault(keyword, "")
    if dataset.PatientSex not in _PATIENT_SEX_CODES:
        dataset.PatientSex = ""
    for keyword in _SHARED_UID_KEYWORDS:
        setattr(dataset, keyword, header.get(keyword) or generate_uid())
    return dataset


def _is_valid_element(header: Dataset, tag: pydicom.tag.BaseTag) -> bool:
    """Return whether `tag` has a valid value. Overlong text, such as a hashed PatientID, counts as valid."""
    try:
        element = header[tag]
        if element.VR in _DATE_TIME_TYPES_BY_VR:
            _DATE_TIME_TYPES_BY_VR[element.VR](element.value)
        elif element.VR in ("AS", "CS") and element.VM == 1:
            validate_value(element.VR, element.value, pydicom.config.RAISE)
        elif element.VR in ("DS", "IS") and element.VM == 1:
            float(element.value)
    except (ValueError, TypeError):
        return False
    return True


def create_dataset(**values: object) -> Dataset:
    """Create a dataset from attribute `values` by keyword."""
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def _to_decimal_strings(numbers: Sequence[float]) -> list[DSfloat]:
    return [DSfloat(float(number), auto_format=True) for number in numbers]
