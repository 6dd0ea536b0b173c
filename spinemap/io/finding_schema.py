"""JSON serialisation of findings and measurements."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from spinemap.core.findings import Code, Finding
from spinemap.core.levels import Level
from spinemap.core.measure_definitions import get_measure_definitions
from spinemap.core.measurements import (
    CoronalCurve,
    Estimate,
    Measurements,
    MeasurementValues,
    Side,
    get_withheld_findings,
)
from spinemap.core.types import Modality

JsonObject = dict[str, Any]


def finding_to_json(finding: Finding) -> JsonObject:
    """Serialise `finding` as an entry of `findings` in result.json."""
    return {
        "code": str(finding.code),
        "text": finding.text,
        "levels": [level.name for level in finding.levels],
        "measurements": list(finding.measurements),
        "needs_review": finding.needs_review,
        "details": dict(finding.details),
        **({} if finding.affected_measurements is None else {"affects": list(finding.affected_measurements)}),
    }


def finding_from_json(entry: JsonObject) -> Finding:
    """Deserialise an `entry` of `findings` in result.json. An unknown code becomes a generic one with the same text."""
    levels = tuple(Level[name] for name in entry["levels"])
    code, details = Code.__members__.get(entry["code"].upper()), entry["details"]
    if code is None:
        code = Code.OTHER_DOUBT if entry["needs_review"] else Code.OTHER_REASON
        details = {"text": entry["text"]}
    affected_measurements = tuple(entry["affects"]) if "affects" in entry else None
    return Finding(code, levels, tuple(entry["measurements"]), details, affected_measurements)


def values_to_json(measurements: Measurements, level: Level | None = None) -> JsonObject:
    """Serialise the values of `level`, or of the whole spine if None, with uncertainties and withholding reasons."""
    values = measurements.by_level.get(level) if level else measurements.overall
    if not values:
        return {}
    return {
        **measurements.get_rounded_values(level),
        "uncertainty": measurements.get_uncertainties(level),
        "withheld": {name: finding.text for name, finding in get_withheld_findings(values).items()},
    }


def measurements_from_json(content: JsonObject) -> Measurements:
    """Deserialise the measurements in the `content` of a result.json, at their stored precision."""
    modality = Modality(content["kind"])
    findings = [finding_from_json(entry) for entry in content["findings"] if entry["measurements"]]
    values_by_level = {}
    for name, entry in content["vertebrae"].items():
        level_findings = [replace(finding, levels=()) for finding in findings if Level[name] in finding.levels]
        if values := _values_from_json(modality, entry, level_findings):
            values_by_level[Level[name]] = values
    value_warnings = tuple(finding for finding in findings if not _is_withholding_finding(finding, content))
    is_image_side = content["measurements"].get("sides_of") == "picture"
    curves = tuple(_curve_from_json(entry, is_image_side) for entry in content["measurements"].get("curves", ()))
    return Measurements(
        modality,
        values_by_level,
        _values_from_json(modality, content["measurements"], findings),
        value_warnings,
        curves,
    )


def curve_to_json(curve: CoronalCurve) -> JsonObject:
    """Serialise `curve` as an entry of `curves` in result.json."""
    return {
        "cobb_deg": round(curve.cobb_deg, 1),
        "upper_level": curve.upper_level.name,
        "lower_level": curve.lower_level.name,
        "apex_level": curve.apex_level.name,
        "side": curve.convex_side,
        "sides_of": "picture" if curve.is_image_side else "patient",
        "uncertainty": {"cobb_deg": round(curve.cobb_deg.uncertainty, 1)},
    }


def _curve_from_json(entry: JsonObject, is_image_side: bool) -> CoronalCurve:
    upper, lower, apex = (Level[entry[f"{part}_level"]] for part in ("upper", "lower", "apex"))
    return CoronalCurve(
        Estimate(entry["cobb_deg"], entry["uncertainty"]["cobb_deg"]),
        upper,
        lower,
        apex,
        Side(entry["side"]),
        is_image_side,
    )


def _values_from_json(modality: Modality, entry: JsonObject, findings: Iterable[Finding]) -> MeasurementValues:
    # Warnings are stored first, so the last finding that names a measure is the one that withholds it.
    findings_by_measure = {
        name: replace(finding, measurements=()) for finding in findings for name in finding.measurements
    }
    uncertainties = entry.get("uncertainty", {})
    values: MeasurementValues = {}
    for name in filter(entry.__contains__, get_measure_definitions(modality, entry)):
        if entry[name] is None:
            values[name] = findings_by_measure[name]
        elif name in uncertainties:
            values[name] = Estimate(entry[name], uncertainties[name])
        else:
            values[name] = entry[name]
    return values


def _is_withholding_finding(finding: Finding, content: JsonObject) -> bool:
    name = finding.measurements[0]
    entry = content["measurements"] if name in content["measurements"] else content["vertebrae"][finding.levels[0].name]
    return entry[name] is None
