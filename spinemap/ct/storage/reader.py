"""Reading of a CT result directory, either as it was written or with the user's edits to its files."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk

from spinemap.core.geometry import BoundingBox, ImageGeometry
from spinemap.core.interpolation import sample_at_points
from spinemap.core.levels import VERTEBRA_LEVELS, Level
from spinemap.core.result import MAX_FLAGGED_CONFIDENCE
from spinemap.core.structures import SACRUM
from spinemap.core.types import Modality
from spinemap.ct.body_shape import CtBody
from spinemap.ct.downsampling import load_mask, load_scan
from spinemap.ct.editing.state import EditableVertebra, EditState, apply_reader_grade
from spinemap.ct.result import CtResult
from spinemap.ct.result_builder import build_result
from spinemap.ct.segmentation.centroids import compute_body_centroids
from spinemap.ct.segmentation.instances import VertebraInstances
from spinemap.ct.segmentation.sacrum_mask import crop_to_foreground
from spinemap.ct.storage import schema
from spinemap.io.atomic_output import is_file_modified
from spinemap.io.filenames import (
    LABELS_FILENAME,
    POINT_MARKUPS_FILENAME,
    RESULT_FILENAME,
    SEGMENTATION_FILENAME,
    STRUCTURE_LABELS_FILENAME,
    STRUCTURE_SEGMENTATION_FILENAME,
)
from spinemap.io.finding_schema import JsonObject
from spinemap.io.foreground_reader import read_segmentation_foreground
from spinemap.io.paths import translate_read_errors
from spinemap.io.result_schema import read_result_json
from spinemap.io.scan import InputMask, Scan
from spinemap.io.slicer_formats import read_point_markups, read_segmentation, read_vertebra_segmentation
from spinemap.io.volume_integrity import verify_volume_concurrently
from spinemap.io.volumes import read_cropped_mask, read_mask

if TYPE_CHECKING:
    from spinemap.io.dicom.headers import DicomSeries

CENTROID_TOLERANCE_MM = 0.02  # result.json rounds coordinates to 0.01 mm, and Slicer may round them again


def read_ct_result(result_directory: Path) -> CtResult:
    """Read the CT result in `result_directory` as it was written, with its label map on the input grid."""
    return read_cropped_ct_result(result_directory).resample_to_input_geometry()


def read_cropped_ct_result(result_directory: Path) -> CtResult:
    """Read the CT result in `result_directory` as it was written; if it is large, on a crop around its structures."""
    content = read_result_json(result_directory, Modality.CT)
    sacrum = _read_sacrum_mask(result_directory, content)
    mask = _read_label_crop(result_directory, sacrum)
    with translate_read_errors(result_directory / RESULT_FILENAME, "a result"):
        result = schema.ct_result_from_json(content, mask.image)
    return replace(result, sacrum=sacrum, input_geometry=mask.source_geometry)


def load_result_scan(result_directory: Path, source: "Path | DicomSeries", series: str | None = None) -> sitk.Image:
    """Read the scan `source`, or its DICOM `series`, at full resolution, to correct the result in `result_directory`.

    A large scan is read only around the segmentation, including any edit to it.
    """
    path = result_directory / SEGMENTATION_FILENAME
    return load_scan(
        source, series, get_mask=partial(load_mask, path if path.exists() else result_directory / LABELS_FILENAME)
    )


def read_edited_ct_result(
    result_directory: Path, scan: sitk.Image | None, reader_grades: Mapping[Level, int | None] | None = None
) -> CtResult:
    """Read the result in `result_directory` with its edited segmentation and points, and measure it on `scan`.

    An edited result is checked again like one that was edited in Slicer. An unedited one keeps its review flags.
    `scan` is None for a mask without a scan. `reader_grades` replace the Genant grades of their levels, and None among
    them restores a computed grade.
    """
    content, is_edited = read_result_json(result_directory, Modality.CT), has_ct_edits(result_directory)
    sacrum = _read_sacrum_mask(result_directory, content)
    source: Scan | InputMask
    if scan is not None:
        source = Scan.from_image(scan)
    elif is_edited:  # the edit may extend beyond any crop of the stored labels
        source = InputMask.from_image(read_mask(result_directory / LABELS_FILENAME))
    else:
        source = _read_label_crop(result_directory, sacrum)
    edited_labels = read_vertebra_segmentation(result_directory / SEGMENTATION_FILENAME, source.image, crop=True)
    edited_labels = BoundingBox.from_mask(edited_labels).crop_image(edited_labels)
    with translate_read_errors(result_directory / RESULT_FILENAME, "a result"):
        stored_result = schema.ct_result_from_json(content, edited_labels)
    label_values = np.unique(sitk.GetArrayViewFromImage(edited_labels))
    levels = [level for level in VERTEBRA_LEVELS if level.value in label_values]
    instance_labels = sitk.ChangeLabel(
        edited_labels, {level.value: instance_number for instance_number, level in enumerate(levels, start=1)}
    )
    instances = VertebraInstances(
        instance_labels,
        _resolve_centroids(edited_labels, levels, read_point_markups(result_directory / POINT_MARKUPS_FILENAME)),
        sacrum=sacrum,
    )

    edit_state = EditState.from_result(stored_result, [level.name for level in stored_result.levels])
    vertebrae = _match_stored_vertebrae(instances, levels, edit_state)
    if is_edited:
        edit_state = edit_state.replace_labeled_vertebrae(vertebrae)
    else:
        edit_state = replace(edit_state, vertebrae=vertebrae)
    for level, grade in (reader_grades or {}).items():
        edit_state = apply_reader_grade(edit_state, level, grade)
    result = build_result(edit_state, instances, source, matching_slices=stored_result.matching_slices)
    return replace(result, input_geometry=result.input_geometry or source.source_geometry)


def has_ct_edits(result_directory: Path) -> bool:
    """Return whether the segmentation, the centroids or the sacrum in `result_directory` differ from those written."""
    content = read_result_json(result_directory, Modality.CT)
    return any(
        has_edits(result_directory, content)
        for has_edits in (_has_edited_centroids, _has_edited_segments, _has_edited_sacrum)
    )


def _has_edited_centroids(result_directory: Path, content: JsonObject) -> bool:
    if not is_file_modified(result_directory / POINT_MARKUPS_FILENAME, content):
        return False
    points = read_point_markups(result_directory / POINT_MARKUPS_FILENAME)
    with translate_read_errors(result_directory / RESULT_FILENAME, "a result"):
        return points.keys() != content["vertebrae"].keys() or not all(
            np.allclose(points[name], entry["centre"], rtol=0, atol=CENTROID_TOLERANCE_MM)
            for name, entry in content["vertebrae"].items()
        )


def _has_edited_segments(result_directory: Path, content: JsonObject) -> bool:
    if not is_file_modified(result_directory / SEGMENTATION_FILENAME, content):
        return False
    original = read_cropped_mask(result_directory / LABELS_FILENAME)
    geometry = original.source_geometry or ImageGeometry.from_image(original.image)
    edited_labels, _ = read_segmentation(result_directory / SEGMENTATION_FILENAME, geometry, crop=True)
    return not _has_same_labels(original.image, edited_labels)


def _has_edited_sacrum(result_directory: Path, content: JsonObject) -> bool:
    """Return whether the sacrum in the structure label map differs from its copy in the structure segmentation."""
    paths = result_directory / STRUCTURE_LABELS_FILENAME, result_directory / STRUCTURE_SEGMENTATION_FILENAME
    if not (content.get("has_sacrum") and is_file_modified(paths[0], content) and paths[1].exists()):
        return False
    with translate_read_errors(result_directory, "a result"), verify_volume_concurrently(paths[1]):
        label_maps = read_cropped_mask(paths[0]).image, read_segmentation_foreground(paths[1])
        return not _has_same_labels(*(labels == SACRUM.label_value for labels in label_maps))


def _has_same_labels(first: sitk.Image, second: sitk.Image) -> bool:
    """Return whether two crops of one grid, `first` and `second`, have the same non-zero voxels."""
    first_voxels, second_voxels = map(sitk.GetArrayViewFromImage, (first, second))
    if np.count_nonzero(first_voxels) != np.count_nonzero(second_voxels):
        return False
    if not first_voxels.any():
        return True
    first = BoundingBox.from_mask(first).crop_image(first)
    second = ImageGeometry.from_image(first).resample_labels(second)
    return np.array_equal(sitk.GetArrayViewFromImage(first), sitk.GetArrayViewFromImage(second))


def _read_label_crop(result_directory: Path, sacrum: sitk.Image | None) -> InputMask:
    """Read the stored label map. The crop of a large one is extended to cover `sacrum`."""
    mask = read_cropped_mask(result_directory / LABELS_FILENAME)
    labels, geometry = sitk.Cast(mask.image, sitk.sitkUInt8), mask.source_geometry
    if geometry and sacrum is not None:
        box = BoundingBox.from_boxes(map(BoundingBox.from_image, (labels, sacrum)))
        labels = geometry.extract_region(*geometry.compute_voxel_range(box)).resample_labels(labels)
    return replace(mask, image=labels)


def _match_stored_vertebrae(
    instances: VertebraInstances, levels: list[Level], stored_state: EditState
) -> tuple[EditableVertebra, ...]:
    """Return a vertebra for each instance, with the key and body of the stored vertebra at its position, if any."""
    confidences = {vertebra.level: vertebra.confidence for vertebra in stored_state.vertebrae}
    # Match by position, because segments may have been renamed.
    instance_numbers = sample_at_points(instances.instance_labels, stored_state.centroids_lps_mm, order=0, fill_value=0)
    stored_by_index = {
        int(number) - 1: vertebra for number, vertebra in zip(instance_numbers, stored_state.vertebrae, strict=True)
    }
    vertebrae = []
    for index, level in enumerate(levels):
        stored = stored_by_index.get(index)
        vertebra = EditableVertebra(
            key=stored.key if stored else f"added {level.name}",
            level=level,
            centroid_lps_mm=tuple(instances.centroids_lps_mm[index].tolist()),
            confidence=confidences.get(level, MAX_FLAGGED_CONFIDENCE),
            volume_mm3=float(instances.volumes_mm3[index]),
            body=stored.body if stored else CtBody(),
        )
        vertebrae.append(vertebra)
    return tuple(vertebrae)


def _read_sacrum_mask(result_directory: Path, content: JsonObject) -> sitk.Image | None:
    if not content.get("has_sacrum") or not (result_directory / STRUCTURE_LABELS_FILENAME).exists():
        return None
    return crop_to_foreground(
        read_cropped_mask(result_directory / STRUCTURE_LABELS_FILENAME).image == SACRUM.label_value
    )


def _resolve_centroids(labels: sitk.Image, levels: list[Level], points: dict[str, np.ndarray]) -> np.ndarray:
    """Return the stored point inside each vertebra regardless of its label, or else the computed body centroid."""
    centroids = {}
    for label, point in points.items():
        (label_value,) = sample_at_points(labels, point[None], order=0, fill_value=0)
        if label_value:
            centroids[Level(int(label_value))] = point
        elif label in Level.__members__:  # the centroid of C1 lies outside its ring
            centroids.setdefault(Level[label], point)
    for level in set(levels) - centroids.keys():
        vertebra_labels = sitk.Mask(labels, labels == level.value)
        box = BoundingBox.from_mask(vertebra_labels)  # a tiny segment may vanish on the 1 mm grid
        centroids[level] = compute_body_centroids(vertebra_labels).get(level, box.min_lps_mm + box.size_mm / 2)
    return np.array([centroids[level] for level in levels])
