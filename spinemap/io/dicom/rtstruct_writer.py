"""Writer for an RT Structure Set with TG-263 names, contoured on the slices of the source series."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
import SimpleITK as sitk
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from spinemap.core.geometry import transform_points
from spinemap.core.structures import CANAL, SACRUM, Structure, StructureType
from spinemap.io.contours import iter_keyhole_polygons
from spinemap.io.dicom.export_source import (
    PRODUCT_NAME,
    ExportSource,
    create_dataset,
    create_instance_keywords,
    save_instance,
)
from spinemap.io.dicom.seg_writer import get_structure_code

RTSTRUCT_SERIES_NUMBER = 902
COORDINATE_DECIMALS = 4  # planning systems match a contour to its slice within about 0.01 mm
_STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management, by which a structure set names its study
_TG263_NAMES = {SACRUM: "Sacrum", CANAL: "SpinalCanal"}


def get_tg263_name(structure: Structure) -> str:
    """Return the AAPM TG-263 name of `structure`, or "" if it has none. T13 and L6 follow the other vertebrae."""
    level = structure.level
    if structure.structure_type is StructureType.VERTEBRA and level:
        return f"VB_T{level.name[1:]:0>2}" if level.is_thoracic else f"VB_{level.name}"
    return _TG263_NAMES.get(structure, "")


def write_rtstruct(
    label_maps: Iterable[tuple[sitk.Image, Sequence[Structure]]], source: ExportSource, path: Path
) -> None:
    """Write an RT Structure Set on the slices of `source` to `path`.

    Args:
        label_maps: Pairs of a label map and its structures. A structure without a TG-263 name is omitted.
        source: The series that the contours reference.
        path: The output file.
    """
    contours: dict[Structure, list[Dataset]] = {}
    for labels, structures in label_maps:
        contours |= _trace_structures(labels, list(filter(get_tg263_name, structures)), source)
    structure_set = _create_structure_set(source)
    for number, (structure, contour_items) in enumerate(contours.items(), start=1):
        _append_roi(structure_set, number, structure, contour_items)
    save_instance(structure_set, path)


def _trace_structures(
    labels: sitk.Image, structures: Sequence[Structure], source: ExportSource
) -> dict[Structure, list[Dataset]]:
    """Return the items of ContourSequence for each of `structures` that a slice of `source` intersects."""
    contours: dict[Structure, list[Dataset]] = {structure: [] for structure in structures}
    for section in source.iter_label_sections(labels) if structures else ():
        image_reference = source.create_image_reference(section.frame_index)
        for structure in structures:
            for polygon_px in iter_keyhole_polygons(section.labels == structure.label_value):
                points_lps_mm = transform_points(section.pixel_to_lps, np.c_[polygon_px, np.zeros(len(polygon_px))])
                contours[structure].append(_create_contour(points_lps_mm, image_reference))
    return {structure: contour_items for structure, contour_items in contours.items() if contour_items}


def _create_contour(points_lps_mm: np.ndarray, image_reference: Dataset) -> Dataset:
    contour = create_dataset(
        ContourImageSequence=[image_reference],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points_lps_mm),
    )
    text = "\\".join(map(str, points_lps_mm.round(COORDINATE_DECIMALS).ravel().tolist()))
    # As DS, pydicom would create an object for each of a million numbers. The transfer syntax does not store the VR.
    contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
    return contour


def _create_structure_set(source: ExportSource) -> Dataset:
    header = source.datasets[0]
    structure_set = hd.base.SOPClass(
        study_instance_uid=header.StudyInstanceUID,
        sop_class_uid=RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=ImplicitVRLittleEndian,  # an explicit VR limits ContourData to 64 kB
        **create_instance_keywords(RTSTRUCT_SERIES_NUMBER, "Vertebrae"),
    )
    structure_set.copy_patient_and_study_information(header)
    frame_indices = range(len(source.frames)) if len(source.datasets) > 1 else [None]
    series_reference = create_dataset(
        SeriesInstanceUID=header.SeriesInstanceUID,
        ContourImageSequence=list(map(source.create_image_reference, frame_indices)),
    )
    study_reference = create_dataset(
        ReferencedSOPClassUID=_STUDY_SOP_CLASS_UID,
        ReferencedSOPInstanceUID=header.StudyInstanceUID,
        RTReferencedSeriesSequence=[series_reference],
    )
    frame_of_reference = create_dataset(
        FrameOfReferenceUID=header.FrameOfReferenceUID, RTReferencedStudySequence=[study_reference]
    )
    attributes = create_dataset(
        OperatorsName="",
        FrameOfReferenceUID=header.FrameOfReferenceUID,
        PositionReferenceIndicator=header.get("PositionReferenceIndicator", ""),
        StructureSetLabel=PRODUCT_NAME,
        StructureSetDate=structure_set.InstanceCreationDate,
        StructureSetTime=structure_set.InstanceCreationTime,
        ReferencedFrameOfReferenceSequence=[frame_of_reference],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
        ApprovalStatus="UNAPPROVED",
    )
    structure_set.update(attributes)
    return structure_set


def _append_roi(structure_set: Dataset, number: int, structure: Structure, contour_items: list[Dataset]) -> None:
    structure_set.StructureSetROISequence.append(
        create_dataset(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=structure_set.FrameOfReferenceUID,
            ROIName=get_tg263_name(structure),
            ROIGenerationAlgorithm="AUTOMATIC",
        )
    )
    structure_set.ROIContourSequence.append(
        create_dataset(
            ReferencedROINumber=number,
            ROIDisplayColor=[round(255 * channel) for channel in structure.color],
            ContourSequence=contour_items,
        )
    )
    structure_set.RTROIObservationsSequence.append(
        create_dataset(
            ObservationNumber=number,
            ReferencedROINumber=number,
            RTROIIdentificationCodeSequence=[hd.sr.CodedConcept.from_code(get_structure_code(structure))],
            RTROIInterpretedType="ORGAN",
            ROIInterpreter="",
        )
    )
