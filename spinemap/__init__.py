"""SpineMap detects, segments, labels and measures the vertebrae in CT scans and radiographs.

>>> import spinemap
>>> result = spinemap.segment_ct("scan.nii.gz")  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING

from spinemap.core.errors import SpineMapError
from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.version import __version__ as __version__

if TYPE_CHECKING:
    from spinemap.api.functions import localize_xray, read_result, segment_ct
    from spinemap.cohort.corrections import correct_cohort
    from spinemap.cohort.dataframes import read_cohort
    from spinemap.cohort.run import run_cohort
    from spinemap.compare.comparison import compare_results
    from spinemap.compare.report import write_comparison
    from spinemap.ct.storage.writer import write_ct_result
    from spinemap.evaluation.reader_agreement import compute_agreement
    from spinemap.io.radiographs import read_film
    from spinemap.io.volumes import read_mask, read_scan
    from spinemap.xray.storage import write_xray_result

__all__ = [
    "Code",
    "Finding",
    "Level",
    "SpineMapError",
    "compare_results",
    "compute_agreement",
    "correct_cohort",
    "localize_xray",
    "read_cohort",
    "read_film",
    "read_mask",
    "read_result",
    "read_scan",
    "run_cohort",
    "segment_ct",
    "write_comparison",
    "write_ct_result",
    "write_xray_result",
]

# Imported on first use: Slicer loads this package at start-up, before onnxruntime is installed.
_LAZY_EXPORT_MODULES = {
    "compare_results": "compare.comparison",
    "write_comparison": "compare.report",
    "run_cohort": "cohort.run",
    "correct_cohort": "cohort.corrections",
    "read_cohort": "cohort.dataframes",
    "compute_agreement": "evaluation.reader_agreement",
    "read_result": "api.functions",
    "segment_ct": "api.functions",
    "localize_xray": "api.functions",
    "read_film": "io.radiographs",
    "write_xray_result": "xray.storage",
    "read_mask": "io.volumes",
    "read_scan": "io.volumes",
    "write_ct_result": "ct.storage.writer",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> object:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_EXPORT_MODULES[name]}"), name)
