"""Pseudo-labeling of unlabelled CT scans with the model of the previous training round."""

import json
from dataclasses import replace
from pathlib import Path

from spinemap.core.errors import SpineMapError
from spinemap.core.findings import Code
from spinemap.ct.model import CtModel
from spinemap.ct.pipeline import segment_ct
from spinemap.datasets.ct import Annotator, CtSample
from spinemap.io.checksums import compute_content_checksum
from spinemap.io.paths import write_image
from spinemap.io.volumes import read_scan

# Model-labelled levels from a visual inspection, by scan name: NAME@L,P,S for a level counted from C1, the ribs or the
# sacrum, or else `UNCOUNTABLE` or `EXCLUDED`. An unlisted scan is used only if its labels need no review.
VERIFIED_LEVELS_PATH = Path(__file__).with_name("counted_levels.json")
UNCOUNTABLE = "uncountable"
EXCLUDED = "left out"
_SEGMENTATION_FAULT_CODES = (Code.SHAPE_IMPOSSIBLE, Code.SPACING_IMPOSSIBLE, Code.DISCS_FILLED)


def generate_ct_pseudo_labels(sample: CtSample, model_directory: Path, cache_directory: Path) -> CtSample | None:
    """Return `sample` with pseudo-labels, which are cached in `cache_directory`, or None if they are rejected."""
    assert sample.image_path
    verified_level = json.loads(VERIFIED_LEVELS_PATH.read_bytes()).get(sample.name)
    checksum = compute_content_checksum([sample.image_path], verified_level, CtModel(model_directory).checksum)
    labels_path, rejection_path = cache_directory / f"{checksum}.nii.gz", cache_directory / f"{checksum}.rejected"
    if verified_level == EXCLUDED:
        return None
    if not labels_path.exists() and not rejection_path.exists():
        try:
            level_constraints = [] if verified_level in (None, UNCOUNTABLE) else [verified_level]
            result = segment_ct(read_scan(sample.image_path), levels=level_constraints, model=model_directory)
            # An uncertain fracture grade says nothing about the labels.
            has_doubtful_labels = any(flag.needs_review for flag in result.review_flags) or any(
                finding.code in _SEGMENTATION_FAULT_CODES for finding in result.findings
            )
            if has_doubtful_labels and verified_level is None:
                raise SpineMapError(result.summary())
        except SpineMapError as error:
            rejection_path.write_text(f"{sample.name}: {error}\n", encoding="utf-8")
        else:
            temporary_path = cache_directory / "partial.nii.gz"
            write_image(result.labels, temporary_path)
            temporary_path.replace(labels_path)
    labeled_sample = replace(
        sample, labels_path=labels_path, annotator=Annotator.SPINEMAP_MODEL, has_levels=verified_level != UNCOUNTABLE
    )
    return labeled_sample if labels_path.exists() else None
