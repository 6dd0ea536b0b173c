"""Case discovery: every file that may be an image becomes a case, which succeeds or fails with a message."""

import errno
import gzip
import os
import re
import shutil

import numpy as np
import openpyxl
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from support.cohorts import count_statuses, find_counts, get_result_mtimes, replace_bytes, write_radiographs
from support.phantoms import (
    assert_same_image,
    build_column_mask,
    compute_label_agreement,
    create_ct_dataset,
    generate_uids,
    read_table_rows,
    write_series,
)

from spinemap import SpineMapError, read_result, run_cohort, segment_ct, write_ct_result
from spinemap.cohort.discovery import find_cases
from spinemap.core.types import Modality


def collect_errors(kind, source, output, **options):
    """Run the cohort, and return the error message of every case, which is empty on success."""
    run_cohort(kind, source, output, **options)
    rows = read_table_rows(output / "cases.csv")
    return {row["case"]: row["message"] if row["status"] == "failed" else "" for row in rows}


def zip_directory(directory, keep_original=False):
    shutil.make_archive(directory, "zip", directory)
    if not keep_original:
        shutil.rmtree(directory)


@pytest.mark.usefixtures("fake_modality")
def test_unreadable_scans_are_failed_cases(small, tmp_path):
    images = tmp_path / "in"
    for path in write_series(small, images / "comma").iterdir():
        spacing = pydicom.dcmread(path).get_item("PixelSpacing").value
        path.write_bytes(path.read_bytes().replace(spacing, spacing.replace(b".", b",")))
    write_series(small[:, :, :3], images / "half copied")
    for path in write_series(small, images / "cut").iterdir():
        path.write_bytes(path.read_bytes()[:300])
    for name in ("seven.7z", "download.nii.gz.part", "headless.img", "broken.zip", "junk/a.dcm", "notes.txt"):
        (images / name).parent.mkdir(exist_ok=True)
        (images / name).write_text(name)
    (images / "link.nii").symlink_to(images / "absent.nii")
    expected_patterns = {
        "comma": "decimal comma",
        "half copied": r"\b3 .*slices",
        "cut": r"\b11 .*files",
        "seven": r"seven\.7z.*zip",
        "download": r"read .*download\.nii\.gz\.part",
        "headless": r"headless\.hdr",
        "broken": "not a zip file",
        "junk": "damaged|corrupt",
        "link": "does not exist",
    }
    errors = collect_errors("ct", images, tmp_path / "out")
    assert len(errors) == len(expected_patterns)
    for prefix, pattern in expected_patterns.items():
        (message,) = (message for name, message in errors.items() if name.startswith(prefix))
        assert re.search(pattern, message), prefix


@pytest.mark.usefixtures("fake_modality")
def test_unlistable_directory_is_reported_and_its_results_are_retained(tmp_path, monkeypatch):
    images, output = write_radiographs(tmp_path / "in", "closed/a.png"), tmp_path / "out"
    run_cohort("xray", images, output)
    mtimes = get_result_mtimes(output)
    write_radiographs(images, "open/b.png")

    def wrap_with_denial(function):  # file modes do not restrict root, and do not exist on Windows
        def check_access(path, *arguments, **keywords):
            if str(path).startswith(str(images / "closed")):
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return function(path, *arguments, **keywords)

        return check_access

    for name in ("scandir", "stat"):
        monkeypatch.setattr(os, name, wrap_with_denial(getattr(os, name)))
    cohort = run_cohort("xray", images, output, overwrite=True)
    assert count_statuses(cohort) == {"done": 2}
    assert find_counts(cohort.message, f"{images / 'closed'} (Permission denied)") == [1]
    assert get_result_mtimes(output).items() > mtimes.items()


def test_reports_scouts_and_other_modalities_are_skipped(small, tmp_path):
    write_series(small, tmp_path / "p1", PatientID="1", SeriesNumber=2)
    write_series(small[:, :, :1], tmp_path / "test shot", PatientID="1", SeriesNumber=1)
    write_series(small, tmp_path / "mr", Modality="MR")
    zip_directory(write_series(small, tmp_path / "zipped mr", Modality="MR"))
    report = pydicom.Dataset()
    report.SOPClassUID, report.SOPInstanceUID = pydicom.uid.XRayRadiationDoseSRStorage, "1.2"
    report.save_as(tmp_path / "p1/dose.dcm", implicit_vr=True, enforce_file_format=True)
    cases, warning = find_cases(Modality.CT, tmp_path, tmp_path / "out")
    assert ([case.name for case in cases], find_counts(warning, "files")) == (["p1"], [15])


def test_series_with_equal_uids_stay_separate_and_a_split_series_is_merged(small, tmp_path):
    common_uids = generate_uids()
    for number in range(2):
        write_series(small + number, tmp_path / f"p{number}", **common_uids)
    for number, path in enumerate(sorted(write_series(small, tmp_path / "scattered").iterdir())):
        (path.parent / str(number % 2)).mkdir(exist_ok=True)
        path.rename(path.parent / str(number % 2) / path.name)
    cases, _ = find_cases(Modality.CT, tmp_path, tmp_path / "out")
    assert {case.name: len(case.series.frames) for case in cases} == {"p0": 12, "p1": 12, "scattered": 12}


def test_zipped_scans_are_read_and_a_zip_of_an_existing_directory_counts_once(small, tmp_path, fake_modality):
    images = tmp_path / "in"
    zip_directory(write_series(small, images / "both"), keep_original=True)
    for number in (2, 3):
        write_series(small, images / "two", SeriesNumber=number)
    zip_directory(images / "two")
    (images / "volume").mkdir()
    sitk.WriteImage(small, images / "volume/ct.nii")
    shutil.copy(images / "volume/ct.nii", images / "bare")
    replace_bytes(images / "bare", b"\0" * 8 + b"n+1", b"x" * 8 + b"n+1")  # changes the checksum only
    zip_directory(images / "volume")
    errors = collect_errors("ct", images, tmp_path / "out")
    assert [name[:6] for name in errors] == ["bare", "both", "two_2-", "two_3-", "volume"]
    assert not any(errors.values())
    assert len(fake_modality.calls) == 5
    for image, _ in fake_modality.calls:
        assert_same_image(image, small)


def test_radiographs_of_all_formats_are_read_and_unreadable_files_fail(radiograph, tmp_path, fake_modality):
    images = tmp_path / "in"
    (images / "zipped").mkdir(parents=True)
    for name in ("a.bmp", "b.webp", "zipped/c.png"):
        Image.fromarray(radiograph).save(images / name, lossless=True, method=0)
    zip_directory(images / "zipped")
    sitk.WriteImage(sitk.GetImageFromArray(radiograph), images / "d.nrrd")
    sitk.WriteImage(sitk.Image([9, 9, 9], sitk.sitkInt16), images / "ct.nrrd")
    (images / "phone.heic").write_text("not an image")
    create_ct_dataset(radiograph.astype(int), Modality="DX").save_as(images / "IM1", enforce_file_format=True)
    (images / "IM1").write_bytes((images / "IM1").read_bytes()[:300])
    failed = {name: bool(message) for name, message in collect_errors("xray", images, tmp_path / "out").items()}
    assert failed == {"IM1": True, "a": False, "b": False, "d": False, "zipped": False, "phone.heic": True}
    assert len(fake_modality.calls) == 4
    for image, _ in fake_modality.calls:
        np.testing.assert_allclose(sitk.GetArrayFromImage(image).squeeze(), radiograph, atol=0.01)


def test_excel_manifest_accepts_dicomdir_zip_mask_directory_and_dicom_seg(tmp_path):
    mask = build_column_mask((19, 20))
    scan = sitk.Cast(mask > 0, sitk.sitkInt16) * 400 - 100
    expected_result = segment_ct(scan, mask=mask, keep_labels=True)
    series, masks, output = write_series(scan, tmp_path / "cd"), tmp_path / "masks", tmp_path / "out"
    write_ct_result(expected_result, tmp_path / "exported", export=["dicom-seg"], series=series)
    zip_directory(series, keep_original=True)
    (series / "DICOMDIR").write_text("only the path is used")
    masks.mkdir()
    for level in expected_result.levels:
        sitk.WriteImage(expected_result.labels == level.value, masks / f"vertebrae_{level.name}.nii.gz")
    workbook = openpyxl.Workbook()
    for row in (["Path", "Case", "Mask"], ["cd/DICOMDIR", 1, "masks"], ["cd.zip", 2, "exported/vertebrae.seg.dcm"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "list.xlsx")
    assert collect_errors("ct", tmp_path / "list.xlsx", output, keep_labels=True) == {"1": "", "2": ""}
    for name in "12":
        assert compute_label_agreement(expected_result.labels, read_result(output / "cases" / name).labels) > 0.95
    next(masks.iterdir()).rename(masks / "rib_left_1.nii.gz")
    with pytest.raises(SpineMapError, match=r" 1 \(mask\)\."):
        run_cohort("ct", tmp_path / "list.xlsx", output, keep_labels=True)


@pytest.mark.usefixtures("fake_modality")
def test_scan_and_its_gzip_count_once_and_keep_their_result(small, tmp_path):
    images, output = tmp_path / "in", tmp_path / "out"
    images.mkdir()
    for name, image in (("a.nii.gz", small), ("b.nii", small + 1), ("b.nii.gz", small + 2)):
        sitk.WriteImage(image, images / name)
    assert list(collect_errors("ct", images, output)) == ["a", "b", "b-2"]
    mtimes = get_result_mtimes(output)
    (images / "a.nii").write_bytes(gzip.decompress((images / "a.nii.gz").read_bytes()))
    assert find_counts(run_cohort("ct", images, output).message, "copy") == [1]
    assert get_result_mtimes(output) == mtimes
    assert read_table_rows(output / "cases.csv")[0]["same_image_as"] == str(images / "a.nii")

    (images / "b.nii.gz").write_bytes(gzip.compress((images / "b.nii").read_bytes()))
    assert list(collect_errors("ct", images, tmp_path / "second output")) == ["a", "b"]
