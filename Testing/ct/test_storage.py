"""The tables, meshes and DICOM Segmentations of a written CT result."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from support.phantoms import build_column_mask, compute_label_agreement, read_table_rows, write_series
from support.spine_phantom import LUMBAR
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkFiltersCore import vtkFeatureEdges
from vtkmodules.vtkIOGeometry import vtkSTLReader

from spinemap import Level, segment_ct, write_ct_result
from spinemap.cli import main
from spinemap.core.structures import Structure
from spinemap.io.filenames import DICOM_SEG_FILENAMES


def test_json_and_csv_have_same_values_and_withholding_codes(chest_result, tmp_path):
    write_ct_result(chest_result, tmp_path)
    report = json.loads((tmp_path / "result.json").read_text())
    rows = read_table_rows(tmp_path / "measurements.csv")
    assert [row["level"] for row in rows] == list(report["vertebrae"])
    for row in rows:
        values = report["measurements"] | report["vertebrae"][row.pop("level")]
        csv_uncertainties = {
            name.removesuffix("_uncertainty"): row.pop(name) for name in list(row) if "_uncertainty" in name
        }
        json_uncertainties = report["measurements"]["uncertainty"] | values["uncertainty"]
        assert {"cobb_deg", "lordosis_l1_l5_deg", "trabecular_hu"} <= csv_uncertainties.keys()
        assert csv_uncertainties == {name: str(json_uncertainties.get(name, "")) for name in csv_uncertainties}
        codes = dict(entry.split(": ") for entry in row.pop("withheld").split("; "))
        assert row == {name: "" if values[name] is None else str(values[name]) for name in row}
        assert codes.keys() == {name for name in row if values[name] is None}
        assert set(codes.values()) <= {finding["code"] for finding in report["findings"]}
    assert 20 < report["measurements"]["kyphosis_t4_t12_deg"] < 70


@pytest.mark.parametrize("orientation", ["LPS", "RPS"])
def test_meshes_are_watertight_outward_facing_and_aligned_with_labels(orientation, tmp_path):
    result = segment_ct(mask=sitk.DICOMOrient(build_column_mask()[:, :, 14:], orientation), keep_labels=True)
    write_ct_result(result, tmp_path, export=["stl"])
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.ComputePerimeterOff()
    statistics.Execute(result.labels)
    for level in LUMBAR[:4]:
        reader = vtkSTLReader(file_name=str(tmp_path / f"vertebra_{level.name}.stl"))
        reader.Update()
        mesh = reader.GetOutput()
        edges = vtkFeatureEdges(input_data=mesh, boundary_edges=True, non_manifold_edges=False, feature_edges=False)
        edges.Update()
        assert edges.GetOutput().GetNumberOfCells() == 0
        vertex_indices = vtk_to_numpy(mesh.GetPolys().GetConnectivityArray()).reshape(-1, 3)
        triangles = vtk_to_numpy(mesh.GetPoints().GetData()).astype(float)[vertex_indices]
        volumes = np.linalg.det(triangles) / 6  # signed: the sum is positive only if the normals point outward
        assert volumes.sum() == pytest.approx(statistics.GetPhysicalSize(level.value), rel=0.03)
        centroid = volumes @ triangles.sum(axis=1) / 4 / volumes.sum()
        assert centroid == pytest.approx(statistics.GetCentroid(level.value), abs=0.4)


def test_dicom_series_gives_acquisition_settings_and_segmentation_readable_by_dcmqi(short_slab, tmp_path):
    series_directory, output_directory = write_series(short_slab, tmp_path / "series"), tmp_path / "out"
    arguments = ["ct", str(series_directory), "-o", str(output_directory), "--export", "dicom-seg", "--export", "stl"]
    assert main(arguments) == 0
    overall = json.loads((output_directory / "result.json").read_text())["measurements"]
    assert [overall[name] for name in ("kvp", "kernel", "slice_thickness_mm", "contrast")] == [120, "=B30f", 3, "yes"]
    assert ",'=B30f," in (output_directory / "measurements.csv").read_text()
    assert {path.name for path in output_directory.iterdir() if b"Private" in path.read_bytes()} == set(
        DICOM_SEG_FILENAMES
    )

    segmentation_path = output_directory / "vertebrae.seg.dcm"
    segmentation, source = pydicom.dcmread(segmentation_path), pydicom.dcmread(next(series_directory.iterdir()))
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == source.SeriesInstanceUID
    command = [Path(sys.executable).with_name("segimage2itkimage"), "--inputDICOM", segmentation_path]
    subprocess.run([*command, "--outputDirectory", tmp_path, "-t", "nrrd"], check=True)
    labels = sitk.ReadImage(output_directory / "vertebrae.nii.gz")
    for segment in segmentation.SegmentSequence:
        level = Level[segment.SegmentLabel]
        assert segment.SegmentedPropertyTypeCodeSequence[0].CodeValue == Structure.from_level(level).snomed_concept[0]
        assert (
            compute_label_agreement(
                labels == level.value, sitk.ReadImage(tmp_path / f"{segment.SegmentNumber}.nrrd") > 0
            )
            == 1
        )


def test_dicom_seg_export_requires_dicom_input(tmp_path, capsys):
    assert main(["ct", "scan.nii.gz", "-o", str(tmp_path), "--export", "dicom-seg"]) == 1
    assert "DICOM" in capsys.readouterr().err
