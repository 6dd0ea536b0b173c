"""Time each export format on the CT sample as DICOM, and on the same anatomy as a series of 512 x 512 x 600 voxels.

The first table has the CPU time and added peak memory of each format alone. With `--interfaces`, a second table has
whole runs with every format, from the command line and from Python; a mask replaces the networks. Linux only.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import spinemap
from spinemap.core.geometry import BoundingBox, ImageGeometry
from spinemap.ct.result import CtResult
from spinemap.ct.storage.exports import ExportWriter
from spinemap.ct.structures.derived_masks import derive_structure_masks
from spinemap.samples import CHEST_CT_PATH

sys.path.append(str(Path(__file__).parents[1] / "Testing"))
from support.phantoms import write_series

FORMATS = "dicom-seg", "dicom-sr", "rtstruct", "crops"
LARGE_SIZE = 512, 512, 600
LARGE_PIXEL_MM = 0.7
PYTHON_SCRIPT = """import sys, spinemap
scan, mask, output, *formats = sys.argv[1:]
spinemap.segment_ct(scan, mask=mask, keep_labels=True).save(output, export=formats)"""


def build_large_geometry(scan: sitk.Image) -> ImageGeometry:
    """Build a grid of `LARGE_SIZE` with the centre and length of `scan`."""
    box = BoundingBox.from_image(scan)
    spacing_mm = np.array([LARGE_PIXEL_MM, LARGE_PIXEL_MM, box.size_mm[2] / LARGE_SIZE[2]])
    origin_lps_mm = (box.min_lps_mm + box.max_lps_mm - spacing_mm * np.subtract(LARGE_SIZE, 1)) / 2
    return ImageGeometry(LARGE_SIZE, tuple(origin_lps_mm), tuple(spacing_mm), scan.GetDirection())


def read_memory_mb(field_name: str) -> float:
    """Return the field `field_name` of this process's status, such as VmRSS."""
    return int(re.findall(rf"{field_name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def time_formats(result: CtResult, scan: sitk.Image, series_directory: Path, output_directory: Path) -> None:
    """Print the cost of each format. The first also indexes the series, which the DICOM formats share."""
    writer = ExportWriter(result, *derive_structure_masks(result), scan, series_directory)
    for export_format in FORMATS:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start_mb, start_seconds = read_memory_mb("VmRSS"), time.process_time()
        error = writer.write_format(export_format, output_directory)
        seconds, added_mb = time.process_time() - start_seconds, read_memory_mb("VmHWM") - start_mb
        print(f"  {export_format:12}{seconds:6.1f} s{added_mb:7.0f} MB {error}", flush=True)


def time_interfaces(series_directory: Path, mask_path: Path, output_directory: Path) -> None:
    """Print the CPU time and peak memory of a process that measures the mask and writes every format."""
    options = ["--mask", str(mask_path), "--keep-labels", "--quiet", *(f"--export={name}" for name in FORMATS)]
    arguments_by_interface: dict[str, list[str | Path]] = {
        "command line": ["-m", "spinemap", "ct", series_directory, "-o", output_directory / "command", *options],
        "Python": ["-c", PYTHON_SCRIPT, series_directory, mask_path, output_directory / "python", *FORMATS],
    }
    for interface, arguments in arguments_by_interface.items():
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, failure = usage.ru_utime + usage.ru_stime, "failed" if status else ""
        print(f"  {interface:12}{seconds:6.1f} s{usage.ru_maxrss / 1024:7.0f} MB {failure}", flush=True)


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interfaces", action="store_true", help="also time whole runs")
    parser.add_argument("--result", type=Path, help="a stored result of the sample, to skip the networks")
    args = parser.parse_args()
    sample = spinemap.read_scan(CHEST_CT_PATH)
    result = spinemap.read_result(args.result) if args.result else spinemap.segment_ct(sample)
    assert isinstance(result, CtResult)
    import_module("spinemap.io.dicom.sr_writer")  # imports highdicom, which is not timed
    for geometry in ImageGeometry.from_image(sample), build_large_geometry(sample):
        print(" x ".join(map(str, geometry.size)), flush=True)
        labels = geometry.resample_labels(result.labels)
        scan = sitk.Resample(sample, labels, interpolator=sitk.sitkNearestNeighbor, defaultPixelValue=-1000)
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            series_directory = write_series(scan, directory / "series")
            cropped_labels = BoundingBox.from_mask(labels).crop_image(labels)
            time_formats(replace(result, labels=cropped_labels), scan, series_directory, directory)
            if args.interfaces:
                sitk.WriteImage(labels, directory / "mask.nii.gz")
                time_interfaces(series_directory, directory / "mask.nii.gz", directory)


if __name__ == "__main__":
    main()
