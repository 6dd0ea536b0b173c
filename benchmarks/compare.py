"""Score how `compare` matches vertebrae, detects a synthetic collapse and distinguishes patients."""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import numpy as np
import perturbations
import SimpleITK as sitk
from repeatability import MATCH_TOLERANCE_MM, iter_simulated_rescans

from spinemap import SpineMapError, compare_results, read_mask, read_result, read_scan, segment_ct, write_ct_result
from spinemap.core.levels import STANDARD_LEVELS
from spinemap.ct.result import CtResult
from spinemap.spine.fracture_grading import GENANT_GRADE_KEY

LEVEL_OFFSETS_BY_HEIGHT_LOSS = {0.25: -1, 0.4: -2}  # each collapsed scan is also mislabelled by this many levels
ROTATION = np.reshape(sitk.Euler3DTransform((0, 0, 0), 0.12, -0.08, 0.2).GetMatrix(), (3, 3))
TRANSLATION_MM = np.array([40, -70, 300])
CROP_MARGIN_MM = 85  # above and below the collapse; equal to a slice count, because the warped scan has 1 mm voxels


def get_or_compute_result(directory: Path, scan: sitk.Image, level_offset: int = 0) -> CtResult:
    """Return the result of `scan`, cached in `directory`, with its labels shifted caudally by `level_offset`."""
    if not directory.exists():
        result = segment_ct(scan)
        if level_offset:
            top = STANDARD_LEVELS[STANDARD_LEVELS.index(result.levels[0]) + level_offset]
            result = segment_ct(scan, top=top)
        write_ct_result(result, directory)
    stored_result = read_result(directory)
    assert isinstance(stored_result, CtResult)
    return stored_result


def iter_collapsed_scans(scan: sitk.Image, baseline: CtResult) -> Iterator[tuple[str, float, sitk.Image]]:
    """Yield a level name, a height loss, and a cropped and repositioned copy of `scan` with that collapse."""
    unfractured = [
        vertebra
        for vertebra in baseline.vertebrae
        if baseline.measurements.get_rounded_values(vertebra.level)[GENANT_GRADE_KEY] == 0
    ]
    if not unfractured:  # a neck has no grades
        return
    for tertile, height_loss in enumerate(LEVEL_OFFSETS_BY_HEIGHT_LOSS, start=1):
        vertebra = unfractured[tertile * len(unfractured) // 3]
        assert vertebra.body.shape
        image = perturbations.collapse_body(scan, vertebra.body.shape, height_loss)
        slice_index = image.TransformPhysicalPointToIndex(vertebra.centre_lps_mm)[2]
        cropped = image[:, :, max(slice_index - CROP_MARGIN_MM, 0) : slice_index + CROP_MARGIN_MM]
        image = perturbations.transform_header(cropped, ROTATION)
        image.SetOrigin((image.GetOrigin() + TRANSLATION_MM).tolist())
        yield vertebra.level.name, height_loss, image


def score_rescan(baseline: CtResult, follow_up: CtResult, matrix: np.ndarray) -> Counter[str]:
    """Count the matches and false positives between two results of unchanged anatomy, related by `matrix`."""
    comparison = compare_results(baseline, follow_up)
    baseline_centroids, follow_up_centroids = (
        {vertebra.level: np.array(vertebra.centre_lps_mm) for vertebra in result.vertebrae}
        for result in (baseline, follow_up)
    )
    distances_mm = [
        np.linalg.norm(matrix @ baseline_centroids[baseline_level] - follow_up_centroids[follow_up_level])
        for baseline_level, follow_up_level in comparison.matching.level_map.items()
    ]
    is_significant = [change.is_significant for change in comparison.overall.values()]
    return Counter(
        {
            "rescans": 1,
            "rescans with a fracture": bool(comparison.new_fractures + comparison.worse_fractures),
            "rescans attributed to another patient": comparison.matching.is_same_patient is False,
            "vertebrae matched": len(distances_mm),
            "vertebrae mismatched": sum(distance_mm > MATCH_TOLERANCE_MM for distance_mm in distances_mm),
            "whole-spine changes": len(is_significant),
            "significant whole-spine changes": sum(map(bool, is_significant)),
        }
    )


def main() -> None:
    """Print the counts over all scans."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the directory that caches the results between runs")
    parser.add_argument("scans", type=Path, nargs="+", help="one scan per patient, each in a separate directory")
    args = parser.parse_args()
    counts, baselines = Counter[str](), []
    for path in args.scans:
        scan, directory = sitk.DICOMOrient(read_scan(path), "LPS"), args.work / path.parent.name
        baseline = get_or_compute_result(directory / "first", scan)
        baselines.append(baseline)
        if (labels_path := path.with_name("vertebrae.nii.gz")).exists():
            reference = segment_ct(scan, mask=read_mask(labels_path), keep_labels=True)
            reference_counts = score_rescan(reference, baseline, np.eye(3))
            counts.update({f"reference labels, {title}": count for title, count in reference_counts.items()})
        for index, (_, image, matrix) in enumerate(iter_simulated_rescans(scan)):
            counts.update(score_rescan(baseline, get_or_compute_result(directory / f"rescan_{index}", image), matrix))
        for level, height_loss, image in iter_collapsed_scans(scan, baseline):
            level_offset = LEVEL_OFFSETS_BY_HEIGHT_LOSS[height_loss]
            follow_up = get_or_compute_result(directory / f"collapse_{level}_{height_loss}", image, level_offset)
            comparison = compare_results(baseline, follow_up)
            detected = [fracture.name for fracture in comparison.new_fractures + comparison.worse_fractures]
            print(
                f"{directory.name}: {level} lost {height_loss:.0%}; detected {detected};",
                ", ".join(comparison.warnings),
            )
            counts.update({"collapses": 1, "collapses detected without a false positive": detected == [level]})
    for first, second in combinations(baselines, 2):
        with suppress(SpineMapError):  # the two results have no level in common
            is_same_patient = compare_results(first, second).matching.is_same_patient is True
            counts.update({"pairs of different patients": 1, "pairs attributed to one patient": is_same_patient})
    print(*(f"{title}: {count:d}" for title, count in counts.items()), sep="\n")


if __name__ == "__main__":
    main()
