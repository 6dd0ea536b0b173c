"""The differences between two results, other than a change in the patient, that limit what can be compared."""

from collections.abc import Iterator
from dataclasses import dataclass

from spinemap.compare.matching import VertebraMatching
from spinemap.core.measure_definitions import MEASURE_DEFINITIONS
from spinemap.core.result import Result
from spinemap.ct.result import CtResult

ATTENUATION_MEASURE_NAMES = frozenset({"trabecular_hu", "trabecular_median_hu", "trabecular_sd_hu", "bmd_mg_cm3"})
SIDED_MEASURE_NAMES = frozenset(
    {
        "axial_rotation_deg",
        "left_pedicle_mm",
        "right_pedicle_mm",
        "tilt_deg",
        "t1_tilt_deg",
        "coronal_balance_mm",
        "coronal_balance_widths",
        "c7_csvl_offset_mm",
        "c7_csvl_offset_widths",
    }
)
MAX_AORTA_DIFFERENCE_HU = 60  # the arterial and portal venous phases typically differ by more than 100 HU
MAX_SCALE_DIFFERENCE_FRACTION = 0.04  # radiographic magnification ranges from about 1.1 to 1.4


@dataclass(frozen=True)
class Limitation:
    """A reason why the changes in some measures, or their significance, are not reported.

    Args:
        code: The code that the output files give as the reason.
        text: The warning message.
        measure_names: The names of the affected measures.
        withholds_difference: Whether the difference itself is withheld. Otherwise only its uncertainty is.
    """

    code: str
    text: str = ""
    measure_names: frozenset[str] = frozenset()
    withholds_difference: bool = True


def iter_limitations(first: Result, second: Result, matching: VertebraMatching) -> Iterator[Limitation]:
    """Yield each limitation of the comparison of `first` and `second`, whose vertebrae correspond by `matching`."""
    if matching.is_same_patient is False:
        yield Limitation(
            "another_patient",
            "The vertebral shapes differ: this appears to be another patient. No change is reported.",
            frozenset(first.measurements.definitions | second.measurements.definitions),
        )
    if matching.is_mirrored:
        remedy = "the orientation in its header" if isinstance(first, CtResult) else "the sides, and set --patient-left"
        yield Limitation(
            "mirrored",
            f"One image appears to be mirrored: check {remedy}. Changes that depend on the side are not reported.",
            SIDED_MEASURE_NAMES,
        )
    if isinstance(first, CtResult):
        yield from _iter_protocol_limitations(first, second)
    else:
        yield from _iter_side_limitations(first, second, matching)
        yield from _iter_scale_limitations(first, second, matching)


def _get_settings(first: Result, second: Result, name: str) -> list[float | str]:
    """Return the values of the setting `name` in the results that state it."""
    values = (result.measurements.get_rounded_values().get(name) for result in (first, second))
    return [value for value in values if value is not None and value != "unknown"]


def _iter_protocol_limitations(first: Result, second: Result) -> Iterator[Limitation]:
    voltages, contrasts, aorta_values, kernels = (
        _get_settings(first, second, name) for name in ("kvp", "contrast", "aorta_hu", "kernel")
    )
    are_both_enhanced = contrasts == ["yes", "yes"]
    differences = [
        f"{title} {values[0]} and {values[1]}"
        for title, values in (("tube voltage", voltages), ("contrast", contrasts))
        if len(set(values)) > 1
    ]
    if len(aorta_values) == 2 and abs(float(aorta_values[0]) - float(aorta_values[1])) > MAX_AORTA_DIFFERENCE_HU:
        differences.append(f"contrast phase, with {aorta_values[0]} and {aorta_values[1]} HU in the aorta")
    unknown_titles = [
        title
        for title, is_known in (
            ("tube voltage", len(voltages) == 2),
            ("contrast status", len(contrasts) == 2),
            ("contrast phase", len(aorta_values) == 2 or not are_both_enhanced),
        )
        if not is_known
    ]
    if differences:
        text = f"The acquisitions differ ({'; '.join(differences)}), so no change in attenuation is reported."
        yield Limitation("settings_differ", text, ATTENUATION_MEASURE_NAMES)
        return
    consequence = "so the uncertainty of a change in attenuation is unknown."
    if len(set(kernels)) > 1:
        text = f"The kernels differ ({kernels[0]} and {kernels[1]}), {consequence}"
        yield Limitation("settings_differ", text, ATTENUATION_MEASURE_NAMES, withholds_difference=False)
    if unknown_titles:
        text = f"At least one scan does not show its {' or '.join(unknown_titles)}, {consequence}"
        yield Limitation("settings_unknown", text, ATTENUATION_MEASURE_NAMES, withholds_difference=False)


def _iter_side_limitations(first: Result, second: Result, matching: VertebraMatching) -> Iterator[Limitation]:
    if matching.is_mirrored is not None:
        return
    references = _get_settings(first, second, "sides_of")
    if references != ["patient", "patient"]:
        yield Limitation(
            "settings_differ" if len(set(references)) > 1 else "sides_unknown",
            "It is unknown whether both radiographs show the patient's left on the same side: set --patient-left "
            "for both. Changes that depend on the side are not reported.",
            SIDED_MEASURE_NAMES,
        )


def _iter_scale_limitations(first: Result, second: Result, matching: VertebraMatching) -> Iterator[Limitation]:
    planes = _get_settings(first, second, "scale_at")
    if len(set(planes)) > 1:
        cause = f"The radiographs are calibrated in different planes ({planes[0]} and {planes[1]})"
    elif matching.scale_ratio and abs(matching.scale_ratio - 1) > MAX_SCALE_DIFFERENCE_FRACTION:
        cause = (
            f"The vertebral bodies measure {matching.scale_ratio:.2f} times as large on the second radiograph, "
            "which suggests a different magnification or growth"
        )
    else:
        return
    names = frozenset(name for name, measure in MEASURE_DEFINITIONS[first.kind].items() if measure.unit == "mm")
    yield Limitation("settings_differ", f"{cause}, so no change in millimetres is reported.", names)
