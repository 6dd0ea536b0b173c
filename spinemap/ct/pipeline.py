"""The CT pipeline's entry point, which turns a scan or a mask into labelled and measured vertebrae."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import SimpleITK as sitk

from spinemap.core.chosen_angles import AngleArgument, normalize_chosen_angles
from spinemap.core.errors import SpineMapError
from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.text import parse_enum
from spinemap.core.types import ProgressCallback, ignore_progress
from spinemap.ct.downsampling import crop_large_mask, crop_scan_to_mask, downsample_scan
from spinemap.ct.editing.state import EditState
from spinemap.ct.labeling.assignment import assess_existing_labels, label_vertebrae
from spinemap.ct.model import BINARY_SEGMENTER, CtModel, resolve_ct_model
from spinemap.ct.options import CtMethod, CtOptions, LevelConstraint, parse_bmd_calibration, parse_level_constraints
from spinemap.ct.result import CtResult
from spinemap.ct.result_builder import FirstRun, build_result, compute_measurement_bounding_box
from spinemap.ct.segmentation.spacing_check import MIN_CONFIRMING_BODY_COUNT, validate_unit_spacing
from spinemap.ct.segmenters import SpineSegmentation, segment_from_mask, segment_from_scan
from spinemap.ct.structures.sacral_fusion import measure_sacral_fusion
from spinemap.io.scan import InputMask, Scan
from spinemap.io.volume_stream import VolumeStream
from spinemap.io.volume_validation import clean_scan, has_unit_spacing, validate_volume


def segment_ct(
    scan: sitk.Image | None = None,
    *,
    mask: sitk.Image | None = None,
    keep_labels: bool = False,
    top: Level | str | None = None,
    levels: Iterable[LevelConstraint | str] | str | None = (),
    thoracic: int | None = None,
    lumbar: int | None = None,
    method: CtMethod | str = CtMethod.NETWORK,
    count: int | None = None,
    slice: int | None = None,
    inertia: bool = False,
    hu_to_bmd: str | Sequence[float] | None = None,
    angles: AngleArgument = None,
    model: CtModel | str | Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> CtResult:
    """Segment, label and measure the vertebrae in a CT scan, or separate, label and measure the vertebrae in a mask.

    >>> result = segment_ct(read_scan("scan.nii.gz"), top="T12")  # doctest: +SKIP

    Args:
        scan: The CT image in Hounsfield units, in any orientation and spacing.
        mask: A segmentation to start from, as labels or probabilities. Non-vertebral structures are ignored.
        keep_labels: Whether to measure the vertebrae of `mask` with their existing segmentation and level labels. With
            `top` or `levels`, the segmentation is kept and the levels are counted from the given level.
        top: The level of the most cranial vertebra, such as "T12".
        levels: The levels at given points, each as "NAME@L,P,S" in LPS mm.
        thoracic: The number of thoracic vertebrae: 11, 12 or 13.
        lumbar: The number of lumbar vertebrae: 4, 5 or 6.
        method: "network", or "kmeans" for the method of Altini et al., which requires `count` and `top`.
        count: The number of vertebrae to find (kmeans only).
        slice: The index of a sagittal slice to use instead of the best-ranked slice (kmeans only).
        inertia: Whether to add the inertia tensor to the shape descriptors (kmeans only).
        hu_to_bmd: The slope and intercept of the scanner's calibration from HU to mg/cm³.
        angles: Additional angles to measure in both planes, each as "UPPER:LOWER", such as "T10:L2".
        model: A model directory written by `spinemap train`. The default is the bundled model.
        progress: A callback that receives the name of each step and the fraction completed.

    Raises:
        SpineMapError: If an input is invalid or no vertebra is found.
    """
    options = CtOptions(
        method=parse_enum(CtMethod, method, "method"),
        top=None if top is None else Level.from_name(top),
        level_constraints=parse_level_constraints(levels),
        thoracic=thoracic,
        lumbar=lumbar,
        count=count,
        slice=slice,
        inertia=inertia,
        hu_to_bmd=parse_bmd_calibration(hu_to_bmd),
        keep_labels=keep_labels,
        angles=normalize_chosen_angles(angles),
    )
    ct_model = resolve_ct_model(model)
    input_mask = None if mask is None else InputMask.from_image(validate_volume(mask, "mask"))
    input_scan = None if scan is None else Scan.from_image(validate_volume(scan, "scan"))
    working_mask, working_scan = input_mask and crop_large_mask(input_mask), None
    if input_scan:
        stream = VolumeStream.from_scan(input_scan)
        working_scan = clean_scan(
            crop_scan_to_mask(stream, working_mask.image) if working_mask else downsample_scan(stream, ct_model)
        )
    result = _run_pipeline(working_scan, working_mask, options, ct_model, progress)
    # A caller that reduced a large input itself writes the result without expanding it.
    was_reduced = any(source and source.source_geometry for source in (input_scan, input_mask))
    return result if was_reduced else result.resample_to_input_geometry()


def _run_pipeline(
    scan: Scan | None, mask: InputMask | None, options: CtOptions, model: CtModel, progress: ProgressCallback
) -> CtResult:
    if mask:
        source, segmentation = scan or mask, segment_from_mask(mask, scan, options, model, progress)
    elif options.keep_labels:
        raise SpineMapError("Only a mask has labels to keep: keep_labels requires mask, but none was given.")
    elif scan:
        source, segmentation = scan, segment_from_scan(scan, options, model, progress)
    else:
        raise SpineMapError("Give a scan, a mask, or both.")
    segmentation = replace(
        segmentation, review_flags=(*segmentation.review_flags, *_check_header_transforms(scan, mask))
    )
    progress("Measuring", 0.5 if options.keep_labels else 0.95)
    result = _resolve_sacral_fusion(
        segmentation, partial(_label_and_measure, source=source, options=options, model=model), scan, bool(mask)
    )
    if scan and not mask and _has_unconfirmed_unit_spacing(result, segmentation) and BINARY_SEGMENTER not in model:
        validate_unit_spacing(compute_measurement_bounding_box(result.labels).crop_image(scan.image), model)
    return replace(result, input_geometry=source.source_geometry, slices=segmentation.slices)


def _label_and_measure(
    segmentation: SpineSegmentation, source: Scan | InputMask, options: CtOptions, model: CtModel
) -> CtResult:
    instances, evidence = segmentation.instances, segmentation.evidence
    review_flags = [*segmentation.review_flags, *segmentation.input_flags]
    if segmentation.existing_levels is None:
        labeling_result = label_vertebrae(instances, evidence, options, review_flags, model)
    else:
        labeling_result = assess_existing_labels(instances, segmentation.existing_levels, options, review_flags, model)
    return build_result(
        EditState.from_labeling(labeling_result, instances, options, model),
        instances,
        source,
        first_run=FirstRun(evidence, segmentation.zoom),
        matching_slices=tuple(sagittal_slice.index for sagittal_slice in segmentation.slices),
    )


def _resolve_sacral_fusion(
    segmentation: SpineSegmentation, build: Callable[[SpineSegmentation], CtResult], scan: Scan | None, has_mask: bool
) -> CtResult:
    """Build the result of `segmentation`, and build it again if its last vertebra is fused to the sacrum.

    A segment that has no boundary with the sacrum in a binary mask is labelled as sacral. Any other fused vertebra
    keeps its label. Both outcomes are flagged.
    """
    has_mask_sacrum = has_mask and segmentation.instances.sacrum is not None
    image = scan.image if scan and not has_mask_sacrum else None
    result = build(segmentation)
    if any(finding.code in (Code.DISCS_FILLED, Code.SPACING_IMPOSSIBLE) for finding in result.findings):
        return result
    fusion = measure_sacral_fusion(result, image, segmentation.zoom)
    if fusion.is_complete and segmentation.has_binary_mask and segmentation.evidence:
        merged = replace(segmentation, evidence=segmentation.evidence.mark_as_sacral(len(result.vertebrae) - 1))
        with suppress(SpineMapError):  # no numbering fits, or no vertebra would remain
            result, segmentation = build(merged), merged
            fusion = measure_sacral_fusion(result, image)
    if not fusion.is_fused:
        return result
    flag = Code.FUSED_TO_SACRUM.create_finding(result.levels[-1])
    return build(replace(segmentation, review_flags=(*segmentation.review_flags, flag)))


def _has_unconfirmed_unit_spacing(result: CtResult, segmentation: SpineSegmentation) -> bool:
    """Return whether the spacing may be a default of 1 mm that too few adult vertebrae could confirm or refute."""
    return (
        has_unit_spacing(result.labels)
        and sum(not vertebra.body_partial for vertebra in result.vertebrae) < MIN_CONFIRMING_BODY_COUNT
        and segmentation.zoom == 1
        and all(finding.code is not Code.SPACING_IMPOSSIBLE for finding in result.findings)
    )


def _check_header_transforms(scan: Scan | None, mask: InputMask | None) -> list[Finding]:
    mismatches = scan.metadata.transform_mismatch if scan else "", mask.transform_mismatch if mask else ""
    return [Code.TRANSFORMS_DIFFER.create_finding(how=mismatch) for mismatch in dict.fromkeys(mismatches) if mismatch]
