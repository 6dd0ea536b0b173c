"""Detection of a vertebra that is fused to the sacrum, on a lumbosacral phantom."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from support.ct_results import get_codes
from support.phantom_measurements import fill_region
from support.spine_phantom import DEPTH, DISC, HEIGHT, WIDTH, build_spine

from spinemap import Code, Level
from spinemap.core.levels import STANDARD_LEVELS
from spinemap.core.result import CONFIDENCE_THRESHOLD
from spinemap.ct import pipeline
from spinemap.ct.labeling.evidence import LabelingEvidence
from spinemap.ct.preview.pelvis import render_lumbosacral_views
from spinemap.ct.segmentation.instances import VertebraInstances
from spinemap.ct.segmenters import SpineSegmentation
from spinemap.ct.structures.sacral_fusion import measure_sacral_fusion

LEVELS = (Level.L3, Level.L4, Level.L5)
SACRUM_INSTANCE = len(LEVELS) + 1


@pytest.fixture(scope="module")
def phantom():
    return build_spine([*LEVELS, Level.S1], slice_mm=2)


def add_bone(phantom, fuses_disc=False, process_gap_mm=8):
    """Return the instance labels with a left sacral ala, and a transverse process `process_gap_mm` above it."""
    _, instances = phantom
    center_z = instances.centroids_lps_mm[-2, 2]

    def fill_box(labels, x_range, top_z, bottom_z, value):
        return fill_region(
            labels,
            lambda x, y, z: (
                (x > x_range[0]) & (x < x_range[1]) & (abs(y) < DEPTH / 2 - 3) & (z <= top_z) & (z > bottom_z)
            ),
            value,
        )

    ala_z = center_z - 14
    labels = fill_box(instances.instance_labels, (WIDTH / 2 + 4, 50), ala_z, ala_z - 30, SACRUM_INSTANCE)
    labels = fill_box(labels, (WIDTH / 2 - 2, 50), center_z + 6, ala_z + process_gap_mm, len(LEVELS))
    if fuses_disc:
        endplate_z = center_z - HEIGHT / 2
        labels = fill_box(labels, (-18, 18), endplate_z, endplate_z - DISC - 1, SACRUM_INSTANCE)
    return labels


@pytest.fixture
def run_pipeline(phantom, monkeypatch):
    """Return a function that runs the pipeline on instance labels, with networks that are certain of L3 to L5."""

    def run(labels, has_binary_mask=True, **options):
        instances = VertebraInstances(
            sitk.ChangeLabel(labels, {SACRUM_INSTANCE: 0}),
            phantom[1].centroids_lps_mm[:-1],
            sacrum=labels == SACRUM_INSTANCE,
        )
        probabilities = np.eye(len(STANDARD_LEVELS))[[list(map(STANDARD_LEVELS.index, LEVELS))] * 2]
        evidence = LabelingEvidence(probabilities, sacrum_below_probability=0.99)
        segmentation = SpineSegmentation(instances, evidence=evidence, has_binary_mask=has_binary_mask)
        monkeypatch.setattr(pipeline, "segment_from_mask", lambda *_: segmentation)
        return pipeline.segment_ct(mask=labels, **options)

    return run


def test_free_vertebra_is_not_flagged_and_attenuation_decides_fusion_in_scan(phantom, run_pipeline):
    result = run_pipeline(add_bone(phantom))
    assert (result.levels, result.review_flags) == (LEVELS, ())
    for process_gap_mm, is_fused in ((8, False), (0, True)):
        scan = sitk.Cast(add_bone(phantom, process_gap_mm=process_gap_mm) > 0, sitk.sitkInt16) * 300
        assert measure_sacral_fusion(result, scan).is_fused == is_fused


def test_fused_transverse_process_is_flagged_even_with_top_level(phantom, run_pipeline):
    result = run_pipeline(add_bone(phantom, process_gap_mm=0), top="L3")
    assert result.review_flags == (Code.FUSED_TO_SACRUM.create_finding(Level.L5),)
    assert result.confidences[-1] < CONFIDENCE_THRESHOLD
    assert len(render_lumbosacral_views(replace(result, sacrum=None), None)) == 2


def test_segment_without_boundary_stays_in_sacrum_of_binary_mask(phantom, run_pipeline):
    result = run_pipeline(add_bone(phantom, fuses_disc=True, process_gap_mm=0))
    assert len(result.levels) == len(LEVELS) - 1
    assert Code.LEFT_OUT_AS_SACRUM in get_codes(result.review_flags)
    assert max(result.confidences) < CONFIDENCE_THRESHOLD


def test_fused_vertebra_above_labeled_sacrum_is_kept_and_flagged(phantom, run_pipeline):
    result = run_pipeline(add_bone(phantom, fuses_disc=True), has_binary_mask=False)
    assert (result.levels, get_codes(result.review_flags)) == (LEVELS, [Code.FUSED_TO_SACRUM])
