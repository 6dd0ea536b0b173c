"""JSON serialisation of CT results (result.json), fitted bodies, and edit states (saved scenes).

Fitted bodies are stored because refitting them to the label map would be less precise.
"""

from collections.abc import Iterable
from contextlib import suppress
from math import prod

import numpy as np
import SimpleITK as sitk

from spinemap.core.errors import SpineMapError
from spinemap.core.levels import Level
from spinemap.core.serialization import from_stored, to_stored
from spinemap.core.types import Annotation, Modality
from spinemap.ct.body_shape import BodyShape, CtBody
from spinemap.ct.editing.state import EditableVertebra, EditState
from spinemap.ct.hips import FemoralHead, Hips
from spinemap.ct.model import CtCalibration, CtModel
from spinemap.ct.options import CtOptions
from spinemap.ct.result import CtResult, CtVertebra
from spinemap.ct.roi import EllipsoidRoi
from spinemap.io.finding_schema import JsonObject, finding_from_json, finding_to_json, values_to_json
from spinemap.io.migration import parse_review_flag
from spinemap.io.result_schema import build_result_json, parse_common_fields
from spinemap.models.model import load_version_1_defaults

_BODY_SHAPE_DECIMALS = 6


def body_to_json(body: CtBody) -> JsonObject:
    """Serialise `body` to a JSON object."""
    shape = body.shape and {
        key: True if isinstance(value, bool | np.bool_) else np.round(value, _BODY_SHAPE_DECIMALS).tolist()
        for key, value in to_stored(body.shape).items()
        if key != "subvoxel" or value  # the default is omitted, so that stored shapes are rewritten unchanged
    }
    return to_stored(body) | {"shape": shape}


def body_from_json(entry: JsonObject | None) -> CtBody:
    """Deserialise a body from `entry`. None gives a body that has not been fitted."""
    if entry is None:
        return CtBody()
    center_lps_mm = entry["region_centre_lps_mm"]
    fields: JsonObject = {name: np.array(value)[()] for name, value in (entry["shape"] or {}).items()}
    return CtBody(
        shape=from_stored(BodyShape, fields) if fields else None,
        mask_moments=tuple(entry["fitted_to"]),
        has_moved_points=entry["points_moved"],
        roi_center_lps_mm=center_lps_mm and tuple(center_lps_mm),
        reader_grade=entry["given_grade"],
    )


def ct_result_to_json(result: CtResult) -> JsonObject:
    """Serialise `result` to the content of result.json."""
    details = {
        "vertebrae": {vertebra.level.name: _vertebra_to_json(vertebra, result) for vertebra in result.vertebrae},
        "has_sacrum": result.sacrum is not None,
        "hip_centres": result.hips.centers_lps_mm.round(2).tolist(),
        "hips": _hips_to_json(result.hips),
        "angle_lines": {name: line.points.round(2).tolist() for name, line in result.angle_lines.items()},
        "next_numbering": [level.name for level in result.next_numbering],
        "matching_slices": list(result.matching_slices),
    }
    return build_result_json(result, details, result.options.to_json())


def ct_result_from_json(content: JsonObject, labels: sitk.Image) -> CtResult:
    """Deserialise a CT result from the `content` of result.json and its label map `labels`."""
    voxels = sitk.GetArrayViewFromImage(labels)
    volumes_mm3 = np.bincount(voxels[voxels > 0], minlength=256) * prod(labels.GetSpacing())
    entries = {Level[name]: entry for name, entry in content["vertebrae"].items()}
    roi_entries = {level: entry["trabecular_region"] for level, entry in entries.items() if entry["trabecular_region"]}
    measurements, review_flags, model_checksum, reviewed = parse_common_fields(content)
    return CtResult(
        labels=labels,
        vertebrae=tuple(
            _vertebra_from_json(level, entry, float(volumes_mm3[level.value])) for level, entry in entries.items()
        ),
        hips=_hips_from_json(content.get("hips")),
        density_regions={level: _roi_from_json(entry) for level, entry in roi_entries.items()},
        angle_lines={
            name: Annotation("Line", np.array(end_points))
            for name, end_points in content.get("angle_lines", {}).items()
        },
        options=CtOptions.from_json(content["options"]),
        next_numbering=tuple(Level[name] for name in content["next_numbering"]),
        matching_slices=tuple(content["matching_slices"]),
        measurements=measurements,
        review_flags=review_flags,
        model_checksum=model_checksum,
        reviewed=reviewed,
    )


def _vertebra_to_json(vertebra: CtVertebra, result: CtResult) -> JsonObject:
    roi = result.density_regions.get(vertebra.level)
    return {
        "centre": [round(coordinate_mm, 2) for coordinate_mm in vertebra.centre_lps_mm],
        "confidence": round(vertebra.confidence, 3),
        "partial": vertebra.partial,
        "body_partial": vertebra.body_partial,
        **values_to_json(result.measurements, vertebra.level),
        "trabecular_region": roi
        and {"centre": roi.center_lps_mm.round(2).tolist(), "radii": roi.radii_lps_mm.T.round(2).tolist()},
        "body": body_to_json(vertebra.body),
    }


def _vertebra_from_json(level: Level, entry: JsonObject, volume_mm3: float) -> CtVertebra:
    return CtVertebra(
        level=level,
        centre_lps_mm=tuple(entry["centre"]),
        confidence=entry["confidence"],
        partial=entry["partial"],
        body_partial=entry["body_partial"],
        volume_mm3=volume_mm3,
        body=body_from_json(entry.get("body")),
    )


def _roi_from_json(entry: JsonObject) -> EllipsoidRoi:
    return EllipsoidRoi(np.array(entry["centre"]), np.transpose(entry["radii"]))


def _hips_to_json(hips: Hips) -> JsonObject:
    return {
        "heads": list(map(to_stored, hips.heads)),
        "reason": None if hips.is_complete else finding_to_json(hips.reason),
    }


def _hips_from_json(entry: JsonObject | None) -> Hips:
    if entry is None:
        return Hips()
    heads = tuple(from_stored(FemoralHead, head | {"centre": tuple(head["centre"])}) for head in entry["heads"])
    return Hips(heads, finding_from_json(entry["reason"])) if entry["reason"] else Hips(heads)


def edit_state_to_json(edit_state: EditState) -> JsonObject:
    """Serialise `edit_state` to a JSON object."""
    return {
        "bones": list(map(_editable_vertebra_to_json, edit_state.vertebrae)),
        "doubts": list(map(finding_to_json, edit_state.review_flags)),
        "options": edit_state.options.to_json(),
        "next_numbering": [level.name for level in edit_state.next_numbering],
        "named_id": edit_state.user_labeled_key,
        "hips": _hips_to_json(edit_state.hips),
        "model_checksum": edit_state.model_checksum,
        "model_folder": edit_state.model_directory,
        "calibration": to_stored(edit_state.calibration),
    }


def edit_state_from_json(content: JsonObject) -> EditState:
    """Deserialise an edit state from the `content` that `edit_state_to_json` returns."""
    return EditState(
        vertebrae=tuple(map(_editable_vertebra_from_json, content["bones"])),
        review_flags=tuple(map(finding_from_json, content["doubts"])),
        options=CtOptions.from_json(content["options"]),
        next_numbering=tuple(Level[name] for name in content["next_numbering"]),
        user_labeled_key=content["named_id"],
        hips=_hips_from_json(content.get("hips")),
        model_checksum=content["model_checksum"],
        model_directory=content["model_folder"],
        calibration=from_stored(CtCalibration, content["calibration"]),
    )


def migrate_version_1_edit_state(content: JsonObject, model_directories: Iterable[str]) -> EditState:
    """Deserialise an edit state from `content` in the version 1 format.

    Version 1 stores findings as sentences, and stores neither the segmentation findings nor the model directory. The
    model is the one in `model_directories` with the same checksum, or else the bundled model.
    """
    sentences = *content["scan_reasons"], *content["naming_reasons"]
    user_labeled_keys = (entry["segment_id"] for entry in content["bones"] if entry["confidence"] == 1)
    migrated_fields = {
        "doubts": [finding_to_json(parse_review_flag(sentence)) for sentence in sentences],
        "named_id": content["named_id"] or next(user_labeled_keys, ""),
        "model_folder": _find_model_directory(content["model_checksum"], model_directories),
        "calibration": load_version_1_defaults(Modality.CT)["calibration"],
    }
    return edit_state_from_json(content | migrated_fields).refresh_review_flags()


def _find_model_directory(checksum: str, model_directories: Iterable[str]) -> str | None:
    for directory in model_directories:
        with suppress(SpineMapError):
            model = CtModel(directory)
            if model.checksum == checksum:
                return model.custom_directory
    return None


def _editable_vertebra_to_json(vertebra: EditableVertebra) -> JsonObject:
    return {
        "segment_id": vertebra.key,
        "name": vertebra.level.name,
        "centre_lps_mm": vertebra.centroid_lps_mm,
        "confidence": vertebra.confidence,
        "volume_mm3": vertebra.volume_mm3,
        "body": body_to_json(vertebra.body),
    }


def _editable_vertebra_from_json(entry: JsonObject) -> EditableVertebra:
    center_lps_mm, body = tuple(entry["centre_lps_mm"]), body_from_json(entry.get("body"))
    return EditableVertebra(
        entry["segment_id"], Level[entry["name"]], center_lps_mm, entry["confidence"], entry["volume_mm3"], body
    )
