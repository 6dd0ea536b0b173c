"""DICOM Segmentation export for anonymized source series."""

import uuid

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import generate_uid
from support.phantoms import write_enhanced_ct, write_series

from spinemap import Level, SpineMapError, read_result, read_scan, segment_ct, write_ct_result
from spinemap.core.structures import Structure, StructureType
from spinemap.io.dicom.export_source import ExportSource
from spinemap.io.dicom.seg_writer import write_dicom_seg

hd = pytest.importorskip("highdicom")
pytestmark = pytest.mark.filterwarnings("ignore:.*(Invalid value|exceeds the maximum|valid)")

# Each keyword maps to a function that returns its value for one slice, or to None if the tag is deleted.
ANONYMIZATIONS = {
    "hashed class": {"SOPClassUID": lambda: "2.25.5703841015643452503209109170649"},
    "no thickness": {"SliceThickness": None},
    "empty thickness": {"SliceThickness": lambda: None},
    "dates": {"StudyDate": lambda: "00000000", "PatientBirthDate": lambda: "ANON", "StudyTime": lambda: "XXXXXX"},
    "free text": {"PatientSex": lambda: "unknown", "PatientAge": lambda: "REMOVED", "PatientID": lambda: "f" * 128},
    "no study": {"StudyInstanceUID": None, "FrameOfReferenceUID": None, "PatientName": None, "Modality": None},
    "per-slice UIDs": {"FrameOfReferenceUID": generate_uid, "StudyInstanceUID": generate_uid},
    "hashed instances": {"SOPInstanceUID": lambda: uuid.uuid4().hex, "StudyInstanceUID": lambda: "study_01"},
    "constant instance UID": {"SOPInstanceUID": lambda: "1.2.3"},
    "Latin-1 name": {"SpecificCharacterSet": lambda: "ISO_IR 100", "PatientName": lambda: "Müller^Jörg"},
}


def read_verified_segmentation(path, result, scan):
    """Read the segmentation at `path`, and assert that it has as many voxels as `result` has on the grid of `scan`."""
    segmentation = hd.seg.segread(path)
    labels = sitk.GetArrayFromImage(sitk.Resample(result.labels, scan, interpolator=sitk.sitkNearestNeighbor))
    assert segmentation.pixel_array.sum() == np.count_nonzero(labels) > 0
    return segmentation


def export_segmentation(result, source, output_directory):
    scan = read_scan(source)
    write_ct_result(result, output_directory, scan, export=["dicom-seg"], series=source)
    return read_verified_segmentation(output_directory / "vertebrae.seg.dcm", result, scan)


def assert_body_and_canal_exported(output_directory, level):
    for stem, structure in (
        ("bodies", Structure(StructureType.BODY, level)),
        ("structures", Structure(StructureType.CANAL)),
    ):
        segments = hd.seg.segread(output_directory / f"{stem}.seg.dcm").SegmentSequence
        assert structure.name in [segment.SegmentLabel for segment in segments]


@pytest.mark.parametrize("anonymization", ANONYMIZATIONS)
def test_anonymized_tags_are_repaired(slab, slab_result, tmp_path, anonymization):
    series_directory = write_series(slab[:, :, 10:16], tmp_path / "in")
    for path in series_directory.iterdir():
        image = pydicom.dcmread(path)
        for keyword, create_value in ANONYMIZATIONS[anonymization].items():
            setattr(image, keyword, create_value()) if create_value else delattr(image, keyword)
        image.save_as(path)
    structures = list(map(Structure.from_level, slab_result.levels))
    source = ExportSource.from_path(series_directory)
    write_dicom_seg(slab_result.labels, structures, source, tmp_path / "seg.dcm")
    segmentation = read_verified_segmentation(tmp_path / "seg.dcm", slab_result, read_scan(series_directory))
    series = segmentation.ReferencedSeriesSequence[0]
    assert series.SeriesInstanceUID == image.SeriesInstanceUID
    assert image.SOPInstanceUID in [instance.ReferencedSOPInstanceUID for instance in series.ReferencedInstanceSequence]
    assert segmentation.PatientName == image.get("PatientName", "")
    assert segmentation.PatientID == image.get("PatientID", "")


def test_multi_frame_source_is_referenced_per_frame(slab, slab_result, tmp_path):
    source = write_enhanced_ct(slab[:, :, 10:16], tmp_path / "ct.dcm")
    source_frames = pydicom.dcmread(source).PerFrameFunctionalGroupsSequence
    for frame in export_segmentation(slab_result, source, tmp_path / "out").PerFrameFunctionalGroupsSequence:
        frame_number = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber
        expected_position = source_frames[frame_number - 1].PlanePositionSequence[0].ImagePositionPatient
        assert frame.PlanePositionSequence[0].ImagePositionPatient == expected_position
    assert_body_and_canal_exported(tmp_path / "out", Level.L2)


def test_failed_export_keeps_remaining_result(slab, slab_result, tmp_path):
    distant_series = write_series(slab[:, :, :6], tmp_path / "distant", shift=lambda index: (0, 0, 900))
    with pytest.raises(SpineMapError, match=r"dicom-seg.*distant.*output"):
        write_ct_result(slab_result, tmp_path / "output", export=["dicom-seg"], series=distant_series)
    assert read_result(tmp_path / "output").levels == slab_result.levels


@pytest.mark.slow
def test_clinical_series_with_blank_uids_is_exported(shared, tmp_path):
    series_directory = shared / "data/ct/dicom/tsexample_jpeg2000"
    result = segment_ct(read_scan(series_directory))
    assert len(export_segmentation(result, series_directory, tmp_path).SegmentSequence) == len(result.levels)
    assert_body_and_canal_exported(tmp_path, Level.T12)
