"""A command rejects a small file that declares an enormous size, before it imports the pipelines."""

import subprocess
import sys

import numpy as np
import openpyxl
import pydicom
from support.phantoms import create_ct_dataset, generate_uids

SCRIPT = """
import sys
from spinemap.cli import main

for arguments in sys.argv[1:]:
    assert main([*arguments.split(), "-o", "out", "--quiet"]) == 1
slow_modules = {"onnxruntime", "scipy.ndimage", "skimage", "spinemap.ct.pipeline", "spinemap.xray.pipeline"}
print(sorted(slow_modules & sys.modules.keys()))
"""


def write_oversized_inputs(directory):
    """Write frames.dcm, rtstruct.dcm and list.xlsx to `directory`."""
    geometry = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
    image = create_ct_dataset(np.zeros((8, 8)), PixelSpacing=[1, 1], **geometry, **generate_uids())
    image.update({"NumberOfFrames": 500_000, "Rows": 512, "Columns": 512, "SpacingBetweenSlices": 1})
    image.save_as(directory / "frames.dcm", enforce_file_format=True)

    structure_set, roi, roi_contours, *contours = (pydicom.Dataset() for _ in range(6))
    for z_mm, contour in enumerate(contours):
        points_mm = [0, 0, z_mm, 4000, 0, z_mm, 4000, 4000, z_mm, 0, 4000, z_mm]
        contour.update({"ContourGeometricType": "CLOSED_PLANAR", "ContourData": points_mm})
    roi.update({"ROINumber": 1, "ROIName": "L3"})
    roi_contours.update({"ReferencedROINumber": 1, "ContourSequence": contours})
    structure_set.update({"SOPClassUID": pydicom.uid.RTStructureSetStorage, "SOPInstanceUID": "1.2"})
    structure_set.update({"Modality": "RTSTRUCT", "StructureSetROISequence": [roi]})
    structure_set.ROIContourSequence = [roi_contours]
    structure_set.save_as(directory / "rtstruct.dcm", implicit_vr=True, enforce_file_format=True)

    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["A1048576"] = "path", "x"
    workbook.save(directory / "list.xlsx")


def test_oversized_inputs_are_rejected_before_the_slow_imports(tmp_path):
    write_oversized_inputs(tmp_path)
    keywords_by_command = {
        "cohort ct list.xlsx": "1,048,576",
        "ct frames.dcm": "500,000",
        "xray frames.dcm": "500000",
        "ct --mask rtstruct.dcm": "4000 x 4000",
    }
    command = [sys.executable, "-c", SCRIPT, *keywords_by_command]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.strip() == "[]", process.stderr
    for keyword, line in zip(keywords_by_command.values(), process.stderr.splitlines(), strict=True):
        assert keyword in line
    assert not (tmp_path / "out").exists()
