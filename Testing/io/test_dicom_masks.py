"""Geometry and validation of DICOM Segmentations and RT Structure Sets."""

from typing import NamedTuple

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from support.phantoms import write_series

from spinemap import Level, SpineMapError, read_mask
from spinemap.core.interpolation import sample_at_points
from spinemap.core.structures import Structure
from spinemap.io.dicom.export_source import ExportSource
from spinemap.io.dicom.seg_writer import write_dicom_seg
from spinemap.io.scan import InputMask

# Each vertebra is a box, given by its minimum and maximum LPS coordinates in mm.
BOXES = {Level.L2: ((6, 10, 4.3), (24, 28, 24.3)), Level.L1: ((6, 10, 36.3), (24, 28, 56.3))}


class SeriesGeometry(NamedTuple):
    slice_positions_mm: np.ndarray
    tilt_deg: float = 0


GEOMETRIES = {
    "regular": SeriesGeometry(np.arange(0, 62, 2.0)),
    "tilted": SeriesGeometry(np.arange(0, 72, 2.0), 15),
    "doubled spacing": SeriesGeometry(np.r_[0:44:2, 44:64:4]),
    "unrelated spacings": SeriesGeometry(np.r_[0:45:1.25, 45:64:3]),
    "missing slice": SeriesGeometry(np.r_[0:14:2, 16:62:2]),
    "rounded": SeriesGeometry(np.arange(0, 60, 0.625).round(1)),
    "tilted and uneven": SeriesGeometry(np.r_[0:44:2, 44:74:3], 15),
}


def create_dataset(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def export_segmentation(directory, geometry):
    """Export `BOXES` on a series with `geometry`. A frame's pixel count is not a multiple of 8."""
    voxels = np.zeros((800, 45, 35), np.uint8)
    for level, (start, stop) in BOXES.items():
        voxels[round(10 * start[2]) : round(10 * stop[2]), start[1] : stop[1], start[0] : stop[0]] = level.value
    labels = sitk.GetImageFromArray(voxels)
    labels.SetSpacing((1, 1, 0.1))
    labels.SetOrigin((0.5, 0.5, 0.05))
    scan = sitk.Image(31, 37, len(geometry.slice_positions_mm), sitk.sitkInt16)
    angle = np.radians(geometry.tilt_deg)
    scan.SetOrigin((0.5, 0.5, 0))
    scan.SetDirection((1, 0, 0, 0, np.cos(angle), 0, 0, -np.sin(angle), 1))
    write_series(scan, directory / "ct", shift=lambda index: (0, 0, geometry.slice_positions_mm[index] - index))
    path = directory / "vertebrae.seg.dcm"
    source = ExportSource.from_path(directory / "ct")
    write_dicom_seg(labels, list(map(Structure.from_level, BOXES)), source, path)
    return path


def create_box_contours(start, stop, geometry):
    slope = np.tan(np.radians(geometry.tilt_deg))
    contours = []
    for position_mm in geometry.slice_positions_mm:
        y_range_mm = start[1], stop[1]
        if slope:
            y_range_mm = np.clip([(position_mm - stop[2]) / slope, (position_mm - start[2]) / slope], *y_range_mm)
        if np.ptp(y_range_mm) > 0 and (slope or start[2] < position_mm < stop[2]):
            corners = zip((start[0], stop[0], stop[0], start[0]), np.repeat(y_range_mm, 2), strict=True)
            contours.append([(x, y, position_mm - slope * y) for x, y in corners])
    return contours


def write_structure_set(directory, geometry, extra_rois=None):
    rois = (extra_rois or {}) | {level.name: create_box_contours(*box, geometry) for level, box in BOXES.items()}
    dataset = create_dataset(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID="1.2",
        Modality="RTSTRUCT",
        StructureSetROISequence=[create_dataset(ROINumber=number, ROIName=name) for number, name in enumerate(rois)],
        ROIContourSequence=[
            create_dataset(
                ReferencedROINumber=number,
                ContourSequence=[
                    create_dataset(
                        ContourGeometricType="CLOSED_PLANAR", ContourData=np.round(points, 1).ravel().tolist()
                    )
                    for points in contours
                ],
            )
            for number, contours in enumerate(rois.values())
        ],
    )
    dataset.save_as(directory / "RS.dcm", implicit_vr=True, enforce_file_format=True)
    return directory / "RS.dcm"


def assert_boxes_are_read(path, geometry=GEOMETRIES["regular"]):
    # The slices sample a box's height of 20 mm to about half their spacing.
    tolerance_mm = np.diff(geometry.slice_positions_mm).max() / 2 + 0.8
    mask = InputMask.from_image(read_mask(path))
    assert set(mask.segment_levels.values()) == BOXES.keys()
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.ComputePerimeterOff()
    statistics.Execute(mask.image)
    for value, level in mask.segment_levels.items():
        start, stop = np.array(BOXES[level])
        assert statistics.GetPhysicalSize(value) == pytest.approx(np.prod(stop - start), rel=tolerance_mm / 20)
        assert statistics.GetCentroid(value)[:2] == pytest.approx((start + stop)[:2] / 2, abs=0.4)
        assert statistics.GetCentroid(value)[2] == pytest.approx((start + stop)[2] / 2, abs=tolerance_mm)
        interior_points = np.linspace(start + 2.5, stop - 2.5, 50)
        assert (sample_at_points(mask.image, interior_points, order=0, fill_value=0) == value).all()


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("write_mask", [export_segmentation, write_structure_set])
def test_mask_keeps_position_and_volume_on_any_slice_geometry(tmp_path, write_mask, geometry):
    assert_boxes_are_read(write_mask(tmp_path, GEOMETRIES[geometry]), GEOMETRIES[geometry])


@pytest.mark.parametrize("write_mask", [export_segmentation, write_structure_set])
def test_mask_without_preamble_and_file_meta_is_read(tmp_path, write_mask):
    dataset = pydicom.dcmread(write_mask(tmp_path, GEOMETRIES["regular"]))
    dataset.preamble = None
    del dataset.file_meta
    dataset.save_as(tmp_path / "bare", implicit_vr=True, little_endian=True)
    assert_boxes_are_read(tmp_path / "bare")


@pytest.mark.parametrize("name", ["LN_Ax_L1_L", "Bladder", "ROI_7"])
@pytest.mark.parametrize(
    "contours",
    [
        create_box_contours((8, 12, 0), (12, 16, 60), SeriesGeometry(np.arange(0.7, 60, 2))),
        [[(40, 0, 0), (40, 90, 0), (40, 90, 90), (40, 0, 90)]],
        [np.zeros((0, 3))],
    ],
    ids=["between the slices", "sagittal", "empty"],
)
def test_unrelated_roi_does_not_change_the_vertebrae(tmp_path, name, contours):
    assert_boxes_are_read(write_structure_set(tmp_path, GEOMETRIES["regular"], {name: contours}))


def test_discs_remain_empty_in_one_roi_of_vertebral_bodies(tmp_path):
    geometry = SeriesGeometry(np.r_[100:120:2, 124:144:2])
    bodies = create_box_contours((6, 10, 99), (24, 28, 150), geometry)
    mask = read_mask(write_structure_set(tmp_path, GEOMETRIES["regular"], {"Spine": bodies}))
    values = sample_at_points(mask, np.array([(15, 20, z) for z in (118, 120, 122, 124)]), order=0, fill_value=0)
    assert (values > 0).tolist() == [True, False, False, True]


def test_four_metre_contours_are_rejected_only_for_a_vertebra(tmp_path):
    contours = create_box_contours((-2000, -2000, 0), (2000, 2000, 60), GEOMETRIES["regular"])
    assert_boxes_are_read(write_structure_set(tmp_path, GEOMETRIES["regular"], {"Couch": contours, "ROI_7": contours}))
    with pytest.raises(SpineMapError, match="4000 x 4000"):
        read_mask(write_structure_set(tmp_path, GEOMETRIES["regular"], {"L3": contours}))


def test_roi_larger_than_a_spine_is_rasterized_coarsely(tmp_path):
    contours = create_box_contours((-950, -290, 0), (950, 290, 60), GEOMETRIES["regular"])
    mask = read_mask(write_structure_set(tmp_path, GEOMETRIES["regular"], {"L3": contours}))
    assert mask.GetNumberOfPixels() < 20_000_000


@pytest.mark.parametrize(
    ("tags", "expected_message"),
    [({"NumberOfFrames": 500_000}, "500,000"), ({"Rows": 60000, "Columns": 60000}, "60000"), ({"Rows": 99}, "trunc")],
)
def test_segmentation_that_declares_absent_pixels_is_rejected(tmp_path, tags, expected_message):
    dataset = pydicom.dcmread(path := export_segmentation(tmp_path, GEOMETRIES["regular"]))
    dataset.update(tags)
    dataset.save_as(path)
    with pytest.raises(SpineMapError, match=expected_message):
        read_mask(path)


def test_segmentation_without_frame_positions_is_rejected_as_radiograph(tmp_path):
    dataset = pydicom.dcmread(path := export_segmentation(tmp_path, GEOMETRIES["regular"]))
    for group in dataset.PerFrameFunctionalGroupsSequence:
        del group.PlanePositionSequence
    dataset.save_as(path)
    with pytest.raises(SpineMapError, match="radiograph"):
        read_mask(path)
