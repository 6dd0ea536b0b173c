"""The tables and summary statistics that the CT and radiograph evaluation reports share."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from spinemap.core.text import format_count
from spinemap.core.types import Modality
from spinemap.core.version import __version__
from spinemap.io.atomic_output import AtomicOutput, write_json
from spinemap.io.tables import CsvRow, write_csv

if TYPE_CHECKING:
    from spinemap.evaluation.agreement import MeasurementPair

CASES_CSV_FILENAME = "cases.csv"
SUMMARY_JSON_FILENAME = "summary.json"
# The measures printed on the console. The files contain every measure.
_CONSOLE_MEASURES = "genant_grade", "trabecular_hu", "cobb_deg", "lordosis_c2_c7_deg"


def compute_mean_and_sd(values: Iterable[float]) -> dict[str, float | None]:
    """Compute the mean and sample SD of `values`, ignoring NaN. A statistic with too few values is None."""
    valid_values = [value for value in values if not np.isnan(value)]
    return {
        "mean": float(np.mean(valid_values)) if valid_values else None,
        "sd": float(np.std(valid_values, ddof=1)) if len(valid_values) > 1 else None,
    }


def format_mean_and_sd(statistics: Mapping[str, float | None]) -> str:
    """Format the `statistics` from `compute_mean_and_sd` as "mean +/- SD"."""
    return " +/- ".join(f"{value:.3f}" for value in statistics.values() if value is not None) or "none"


def create_report_output(
    output_directory: Path, kind: Modality, overwrite: bool, *extra_filenames: str
) -> AtomicOutput:
    """Create the output of a report of modality `kind` with `extra_filenames`, or raise if it cannot be written."""
    from spinemap.evaluation.agreement import list_agreement_filenames  # slow, and training needs only the means

    filenames = CASES_CSV_FILENAME, *extra_filenames, *list_agreement_filenames(kind)
    output = AtomicOutput(output_directory, SUMMARY_JSON_FILENAME, filenames, overwrite)
    output.check_writable()
    return output


def write_summary_tables(
    output_directory: Path,
    kind: Modality,
    rows: list[CsvRow],
    metrics: Mapping[str, object],
    unmatched_names: dict[str, list[str]],
    pairs: list["MeasurementPair"],
) -> list[str]:
    """Write the report, and return a line of case counts followed by the agreement of the main measures.

    Args:
        output_directory: Directory for the report.
        kind: Modality of the results.
        rows: Rows of cases.csv.
        metrics: Aggregate metrics for summary.json.
        unmatched_names: Names of the unmatched references and results, and of the excluded cases.
        pairs: Pairs of predicted and reference measurements.
    """
    # Imported lazily, because training uses this module only for the means.
    from spinemap.evaluation.agreement import compute_agreements, write_agreement

    write_csv(output_directory / CASES_CSV_FILENAME, rows, list(rows[0]))
    case_count, failed_count = len({row["case"] for row in rows}), len({row["case"] for row in rows if row["failed"]})
    agreements = compute_agreements(kind, pairs)
    agreement_fields = {
        "cases_measured": len({pair.case for pair in pairs}),
        "agreement": write_agreement(output_directory, agreements, pairs),
    }
    header = {"format": 1, "kind": kind, "spinemap_version": __version__, "cases": case_count, "failed": failed_count}
    write_json(output_directory / SUMMARY_JSON_FILENAME, {**header, **unmatched_names, **metrics, **agreement_fields})
    scored_message = f"{format_count(case_count, 'case')} scored; {failed_count} without a result, counted as failed."
    skipped_message = (
        f"Skipped {format_count(len(unmatched_names['results_without_reference']), 'result')} without a reference."
    )
    if excluded_names := unmatched_names["cases_excluded"]:
        skipped_message += f" Omitted {format_count(len(excluded_names), 'case')} that the cohort excludes."
    return [
        f"{scored_message} {skipped_message}",
        *(agreement.format_summary() for agreement in agreements if agreement.measure.name in _CONSOLE_MEASURES),
    ]
