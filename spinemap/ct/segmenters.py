"""One segmenter for each mode of the CT pipeline. Each returns a `SpineSegmentation`."""

from dataclasses import dataclass, replace

import SimpleITK as sitk

from spinemap.core.findings import Finding
from spinemap.core.levels import Numbering
from spinemap.core.types import ProgressCallback, ignore_progress, scale_progress
from spinemap.ct.labeling.evidence import LabelingEvidence
from spinemap.ct.labeling.quality import check_scan_quality
from spinemap.ct.masks.cleaning import clean_mask
from spinemap.ct.masks.existing_labels import load_existing_labels
from spinemap.ct.model import BINARY_SEGMENTER, CtModel
from spinemap.ct.options import CtMethod, CtOptions
from spinemap.ct.result import SagittalSlice
from spinemap.ct.segmentation.instances import VertebraInstances
from spinemap.ct.segmentation.network_method import segment_binary_spine, segment_mask_instances
from spinemap.ct.segmentation.pose import PatientPose
from spinemap.ct.segmentation.pose_search import PosedSegmentation, segment_with_pose_search
from spinemap.ct.segmentation.sacrum_mask import SACRUM_MASK_VALUE
from spinemap.io.scan import InputMask, Scan


@dataclass(frozen=True)
class SpineSegmentation:
    """The vertebra instances of a spine, with all that is needed to label them.

    Args:
        instances: The vertebrae, from superior to inferior.
        review_flags: The findings about the patient's pose and anatomy.
        input_flags: The findings about the scan's values or the user's mask.
        evidence: The networks' evidence for the levels, or None if the networks did not separate the vertebrae.
        existing_levels: The level of each instance in the user's mask, or None if the instances are to be labelled.
        has_binary_mask: Whether the instances were cut from a mask that does not distinguish the sacrum.
        zoom: The factor by which the patient was enlarged for the networks.
        slices: For the kmeans method, the sagittal slices whose vertebra count matches, best first.
    """

    instances: VertebraInstances
    review_flags: tuple[Finding, ...] = ()
    input_flags: tuple[Finding, ...] = ()
    evidence: LabelingEvidence | None = None
    existing_levels: Numbering | None = None
    has_binary_mask: bool = False
    zoom: float = 1
    slices: tuple[SagittalSlice, ...] = ()


def segment_from_mask(
    mask: InputMask, scan: Scan | None, options: CtOptions, model: CtModel, progress: ProgressCallback
) -> SpineSegmentation:
    """Find the vertebrae in `mask` as `options` specify. An optional `scan` must have passed `clean_scan`."""
    segmenter = _load_labeled_mask if options.keep_labels else _segment_mask
    return segmenter(mask, scan.image if scan else None, options, model, progress)


def segment_from_scan(scan: Scan, options: CtOptions, model: CtModel, progress: ProgressCallback) -> SpineSegmentation:
    """Find the vertebrae in `scan`, which must have passed `clean_scan`, as `options` and `model` specify."""
    if BINARY_SEGMENTER in model:
        segmentation = _segment_scan_with_binary_network(scan.image, options, model, progress)
    elif options.method is CtMethod.KMEANS:
        segmentation = _segment_scan_with_kmeans(scan.image, options, model, progress)
    else:
        segmentation = _segment_scan_with_networks(scan.image, model, progress)
    return replace(segmentation, input_flags=tuple(check_scan_quality(scan)))


def _segment_scan_with_networks(scan: sitk.Image, model: CtModel, progress: ProgressCallback) -> SpineSegmentation:
    return _add_labeling_evidence(segment_with_pose_search(scan, model, progress), scan, model)


def _segment_scan_with_kmeans(
    scan: sitk.Image, options: CtOptions, model: CtModel, progress: ProgressCallback
) -> SpineSegmentation:
    """Segment the spine with the networks, and separate its vertebrae again by clustering."""
    posed = segment_with_pose_search(scan, model, progress)
    segmentation = _separate_with_kmeans(posed.instances.instance_labels != 0, options, progress)
    return replace(segmentation, review_flags=tuple(posed.iter_findings()), zoom=posed.pose.zoom)


def _segment_scan_with_binary_network(
    scan: sitk.Image, options: CtOptions, model: CtModel, progress: ProgressCallback
) -> SpineSegmentation:
    """Segment the spine as one mask and then separate it, as in Altini et al."""
    spine_mask = segment_binary_spine(scan, model, scale_progress(progress, 0, 0.5))
    return _separate_vertebrae(spine_mask, scan, options, model, scale_progress(progress, 0.5, 1))


def _segment_mask(
    mask: InputMask, scan: sitk.Image | None, options: CtOptions, model: CtModel, progress: ProgressCallback
) -> SpineSegmentation:
    """Reduce the user's `mask` to the spine, and separate its vertebrae regardless of its labels."""
    spine_mask, mask_flags = clean_mask(
        mask, scan, lambda image: segment_with_pose_search(image, model, ignore_progress).instances.instance_labels
    )
    return replace(
        _separate_vertebrae(spine_mask, scan, options, model, progress),
        input_flags=tuple(mask_flags),
        has_binary_mask=bool(sitk.GetArrayViewFromImage(spine_mask).max() < SACRUM_MASK_VALUE),
    )


def _load_labeled_mask(
    mask: InputMask, scan: sitk.Image | None, options: CtOptions, model: CtModel, progress: ProgressCallback
) -> SpineSegmentation:
    """Take the vertebrae from `mask`, and their levels too unless `options` give a level to count from."""
    progress("Reading the labels", 0)
    should_relabel = bool(options.top or options.level_constraints)
    labels = load_existing_labels(mask, scan, model, should_relabel=should_relabel)
    return SpineSegmentation(
        labels.instances, input_flags=labels.review_flags, existing_levels=None if should_relabel else labels.levels
    )


def _separate_vertebrae(
    spine_mask: sitk.Image, scan: sitk.Image | None, options: CtOptions, model: CtModel, progress: ProgressCallback
) -> SpineSegmentation:
    """Separate `spine_mask`, which has the values that `clean_mask` returns, by `options.method`."""
    if options.method is CtMethod.KMEANS:
        return _separate_with_kmeans(spine_mask == 1, options, progress)
    posed = PosedSegmentation(segment_mask_instances(spine_mask, scan, model, progress), PatientPose())
    return _add_labeling_evidence(posed, scan, model)


def _separate_with_kmeans(spine_mask: sitk.Image, options: CtOptions, progress: ProgressCallback) -> SpineSegmentation:
    # Imported lazily because scikit-learn takes a second to import.
    from spinemap.ct.segmentation.kmeans_method import segment_with_kmeans

    progress("Clustering sagittal slices", 0.9)
    instances, slices = segment_with_kmeans(spine_mask, options)
    return SpineSegmentation(instances, slices=slices)


def _add_labeling_evidence(posed: PosedSegmentation, scan: sitk.Image | None, model: CtModel) -> SpineSegmentation:
    posed_scan = None if scan is None else posed.pose.apply_to_image(scan)
    evidence = LabelingEvidence.from_segmentation(posed.segmentation, posed_scan, model)
    return SpineSegmentation(posed.instances, tuple(posed.iter_findings()), evidence=evidence, zoom=posed.pose.zoom)
