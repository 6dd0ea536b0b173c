"""The X-ray model: its networks, and the thresholds and calibration fitted to their weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from spinemap.core.serialization import from_stored, stored_as
from spinemap.core.types import Modality
from spinemap.models.model import Model
from spinemap.models.onnx_session import OnnxNetwork
from spinemap.models.specs import XrayNetworkSpec

DETECTOR = "detector"
REFINER = "refiner"
HIP_LOCATOR = "hips"


@dataclass(frozen=True)
class XrayCalibration:
    """Uncertainty calibration, fitted to the weights of a model for one view.

    The defaults apply to models of release 0.1.0, which store no calibration.

    Args:
        effective_sample_size: The number of independent observations that the level predictions of all bodies count as,
            because predictions for adjacent bodies are correlated.
        corner_error_scale: The standard error of a corner along each axis, as a multiple of its predicted uncertainty.
        listhesis_error_scale: The standard error of a listhesis, as a multiple of its predicted mean error.
    """

    effective_sample_size: float = field(default=1.5, metadata=stored_as("witnesses"))
    corner_error_scale: float = field(default=1.5, metadata=stored_as("error_gain"))
    listhesis_error_scale: float = field(default=1.25, metadata=stored_as("listhesis_error_gain"))

    @classmethod
    def from_description(cls, description: Mapping[str, Any], is_frontal: bool) -> "XrayCalibration":
        """Return the frontal (if `is_frontal`) or lateral calibration from the model.json content `description`."""
        return from_stored(cls, description.get("calibration", {}).get("frontal" if is_frontal else "lateral", {}))


@dataclass(frozen=True)
class XrayThresholds:
    """Decision thresholds for the network outputs.

    Args:
        min_peak_score: The minimum heatmap score of a candidate body.
        visible_body_score: The minimum score of a body at either end of the sequence.
        confident_body_score: The score below which a body is a low-confidence detection.
        min_spine_score: The minimum score of a body sequence that is accepted as a spine.
        confident_spine_score: The sequence score at which the search stops early.
        max_corner_uncertainty: The uncertainty, in body widths, above which a corner is marked as hidden.
    """

    min_peak_score: float = field(metadata=stored_as("least_heat"))
    visible_body_score: float = field(metadata=stored_as("seen_heat"))
    confident_body_score: float = field(metadata=stored_as("clear_heat"))
    min_spine_score: float = field(metadata=stored_as("least_score"))
    confident_spine_score: float = field(metadata=stored_as("clear_score"))
    max_corner_uncertainty: float = field(metadata=stored_as("most_blur"))


class XrayModel(Model):
    """The X-ray model in `directory`, or the bundled model if `directory` is None."""

    def __init__(self, directory: str | Path | None = None) -> None:
        super().__init__(Modality.XRAY, directory)

    def _parse_config(self) -> None:
        networks = self.config["networks"]
        self.specs = {name: XrayNetworkSpec.from_json(name, networks[name]) for name in networks}
        self.thresholds = from_stored(XrayThresholds, self.config["thresholds"])
        self.c2_tilt_bias_deg = float(self.config.get("c2_tilt_bias_deg", 0))
        self.levels = self.specs[DETECTOR].class_levels

    @property
    def has_listhesis_output(self) -> bool:
        """Return whether the refiner predicts listhesis, which those of releases 0.1.0 and 0.2.0 do not."""
        return "listhesis" in self.specs[REFINER].output_channels

    @cached_property
    def detector(self) -> OnnxNetwork:
        """Return the body detection network, which is loaded once and reused for every search pass."""
        return self.load_network(DETECTOR)

    @cached_property
    def refiner(self) -> OnnxNetwork:
        """Return the corner refinement network, which is loaded once."""
        return self.load_network(REFINER)

    def release_networks(self) -> None:
        """Free the sessions, which retain the memory for their largest input. The next use loads them again."""
        for name in ("detector", "refiner"):
            vars(self).pop(name, None)
