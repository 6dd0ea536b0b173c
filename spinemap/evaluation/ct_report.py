"""Evaluation of a directory of CT results, with metrics per case and as mean and SD."""

from math import nan
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from spinemap.core.errors import SpineMapError
from spinemap.core.serialization import from_stored, get_stored_keys
from spinemap.core.structures import iter_vertebra_bounding_boxes
from spinemap.core.types import Modality, ProgressCallback, ignore_progress
from spinemap.datasets.ct import CtSample, discover_ct_samples
from spinemap.evaluation import summary_tables
from spinemap.evaluation.case_matching import find_result_directories, match_results_to_references
from spinemap.evaluation.ct_metrics import CentroidsByLevel, CtMetrics, compute_ct_metrics
from spinemap.evaluation.references import build_ct_measurement_pairs
from spinemap.io.filenames import CENTROIDS_FILENAME, LABELS_FILENAME
from spinemap.io.verse import read_centroids
from spinemap.io.volumes import read_mask

_METRIC_KEYS = [key for key in get_stored_keys(CtMetrics).values() if key != "vertebrae"]


def evaluate_ct(
    results_directory: Path,
    reference_path: Path,
    output_directory: Path,
    overwrite: bool = False,
    held_out: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> str:
    """Score the results against `reference_path`, write the report to `output_directory`, and return a summary."""
    output = summary_tables.create_report_output(output_directory, Modality.CT, overwrite)
    result_directories = find_result_directories(results_directory, LABELS_FILENAME)
    references = [case for case in discover_ct_samples(reference_path) if case.labels_path]
    if (results_directory / LABELS_FILENAME).exists() and len(references) == 1:
        result_directories = {references[0].name: results_directory}
    cases, unmatched_names = match_results_to_references(results_directory, result_directories, references, held_out)
    pairs = []
    rows: list[dict[str, Any]] = []
    for index, case in enumerate(cases):
        name, result_directory, reference, _ = case
        progress(f"Scoring {name}", index / len(cases))
        try:
            metrics = _score_result(result_directory, reference) if result_directory else _score_failed_case(reference)
        except SpineMapError as error:
            raise SpineMapError(f"{name}: {error}") from error
        if metrics:
            rows.append(case.create_row(metrics))
            pairs += build_ct_measurement_pairs(result_directory, reference) if result_directory else []
        elif result_directory:
            unmatched_names["results_without_reference"].append(name)
    if not rows:
        raise SpineMapError("No reference contains vertebrae with VerSe label values.")
    measures = {key: summary_tables.compute_mean_and_sd(row[key] for row in rows) for key in _METRIC_KEYS}
    with output.open_transaction() as staging_directory:
        count_line, *agreement_lines = summary_tables.write_summary_tables(
            staging_directory, Modality.CT, list(rows), {"measures": measures}, unmatched_names, pairs
        )
    metric_lines = [
        f"{name:26}{summary_tables.format_mean_and_sd(statistics)}" for name, statistics in measures.items()
    ]
    return "\n".join([count_line, *metric_lines, *agreement_lines])


def score_case(labels: sitk.Image, centroids: CentroidsByLevel, reference: CtSample) -> CtMetrics | None:
    """Score `labels` and `centroids`, or return None if `reference` has no vertebra, as many in TotalSegmentator."""
    reference_labels = reference.read_labels()
    if not any(iter_vertebra_bounding_boxes(sitk.GetArrayViewFromImage(reference_labels))):
        return None
    return compute_ct_metrics(
        labels, reference_labels, centroids, _read_optional_centroids(reference.centroids_path, reference_labels)
    )


def _score_result(directory: Path, reference: CtSample) -> CtMetrics | None:
    labels = sitk.Cast(read_mask(directory / LABELS_FILENAME), sitk.sitkUInt8)
    return score_case(labels, _read_optional_centroids(directory / CENTROIDS_FILENAME, labels), reference)


def _score_failed_case(reference: CtSample) -> CtMetrics | None:
    """Return the metrics of an empty prediction: zero overlap and undefined distances."""
    reference_labels = reference.read_labels()
    vertebra_count = len(list(iter_vertebra_bounding_boxes(sitk.GetArrayViewFromImage(reference_labels))))
    distances = dict.fromkeys(("assd_mm", "mssd_mm", "centre_distance_mm"), nan)
    zero_metrics = dict.fromkeys(_METRIC_KEYS, 0.0)
    return (
        from_stored(CtMetrics, {"vertebrae": vertebra_count, **zero_metrics, **distances}) if vertebra_count else None
    )


def _read_optional_centroids(path: Path | None, reference_image: sitk.Image) -> CentroidsByLevel:
    return read_centroids(path, reference_image) if path and path.exists() else {}
