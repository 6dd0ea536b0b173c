from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from spinemap.core.levels import Level
from spinemap.core.types import Modality
from spinemap.datasets.xray_labels import XrayLabels
from spinemap.models.model import Model
from spinemap.training.export import load_onnx_weights, stage_model_export
from spinemap.training.xray import calibration, drr
from spinemap.training.xray.dataset import _build_labeled_examples
from spinemap.training.xray.example import LabelSource, XrayExample
from spinemap.training.xray.networks import HipLocator
from spinemap.training.xray.targets import compute_listhesis_targets
from spinemap.xray.detection.corner_refinement import RefinedBodies
from spinemap.xray.geometry import ViewClass, build_rotation_matrix

BODY = np.array([(40, 0), (0, 0), (0, 30), (40, 30)], float)


@pytest.mark.parametrize("seed", range(5))
def test_listhesis_target_is_independent_of_rotation_scale_and_facing(seed):
    rng = np.random.default_rng(seed)
    fraction = rng.uniform(-0.5, 0.5)
    corners = np.concatenate([BODY + np.array([40 * fraction, -40]), BODY])
    corners[:, 0] *= (-1) ** seed
    corners[6:, 0] += 3 * (-1) ** seed
    corners[:4, 0] -= (-1) ** seed  # the posterior wall line is inclined by 3 in 30
    transformed = rng.uniform(0.5, 2) * corners @ build_rotation_matrix(rng.uniform(-1, 1)) + rng.normal(0, 50, 2)
    assert compute_listhesis_targets(torch.tensor(transformed[None])).item() == pytest.approx(fraction)


@pytest.mark.parametrize(("example_count", "expected_deg"), [(30, 2), (29, 0)])
@pytest.mark.parametrize(("view_class", "sign"), [(ViewClass.FACING_RIGHT, 1), (ViewClass.FACING_LEFT, -1)])
def test_bias_at_c2_is_fitted_on_enough_manual_labels(monkeypatch, view_class, sign, example_count, expected_deg):
    tilted = BODY @ build_rotation_matrix(np.radians(2)).T * (sign, 1)
    monkeypatch.setattr(calibration, "refine_corners", lambda *_: RefinedBodies(tilted[None], None, None))
    corners, source = BODY[None] * (sign, 1), LabelSource.MANUAL_CORNERS
    example = XrayExample("a", Image.new("L", (9, 9)), view_class, source, corners, (Level.C2,), np.ones((1, 4), bool))
    examples = [*[example] * example_count, replace(example, source=LabelSource.PSEUDO_LABELS)]
    assert calibration.compute_c2_tilt_bias_deg(examples, None) == expected_deg


def test_shifted_vertebra_moves_in_projection_and_other_structures_stay():
    labels, hu = np.zeros((40, 40, 10), np.uint8), np.zeros((40, 40, 20), np.float32)
    labels[10:20, 15:25, 3:7] = Level.L4.value
    hu[10:20, 15:25, 3:7], hu[30, 30, 15] = 500, 900
    shifted_hu = drr._shift_vertebrae(hu, labels, np.zeros(3), {Level.L4: np.array([5, 2])})
    before, after = (np.argwhere(drr.project_laterally(volume == 500))[:, ::-1] for volume in (hu, shifted_hu))
    np.testing.assert_array_equal(after, before + np.array([5, 2]))
    assert shifted_hu[30, 30, 15] == 900


def test_exported_kernels_take_one_byte_and_reload(tmp_path):
    torch.manual_seed(0)
    network = HipLocator().eval()
    with stage_model_export(Modality.XRAY, {"hips": network}, tmp_path, {}):
        pass
    assert (tmp_path / "hips.onnx").stat().st_size < 1.2 * sum(map(torch.numel, network.parameters()))
    model, batch = Model(Modality.XRAY, tmp_path), torch.rand(network.example_input_shape)
    reloaded_network = HipLocator().load_exported_weights(load_onnx_weights(model, "hips")).eval()
    (output,) = model.load_network("hips")(batch.numpy())
    with torch.no_grad():
        np.testing.assert_allclose(output, reloaded_network(batch), atol=1e-3)
        np.testing.assert_allclose(output, network(batch), atol=0.1)


def test_content_key_changes_with_corrected_levels():
    example = XrayExample(
        "case",
        Image.new("L", (50, 40)),
        ViewClass.FACING_RIGHT,
        LabelSource.MANUAL_CORNERS,
        BODY[None],
        (Level.L4,),
        np.ones((1, 4), bool),
    )
    assert example.compute_content_key() == replace(example, name="copy").compute_content_key()
    assert example.compute_content_key() != replace(example, levels=(Level.L5,)).compute_content_key()


def test_hidden_corner_of_a_reviewed_result_is_not_exact(radiograph, xray_result):
    bodies = [replace(body, hidden_corners=frozenset()) for body in xray_result.vertebrae]
    bodies[-1] = replace(bodies[-1], hidden_corners=frozenset({"anterior_inferior"}))
    labels = XrayLabels.from_result(replace(xray_result, vertebrae=tuple(bodies)))
    (example,) = _build_labeled_examples("neck", Image.fromarray(radiograph).convert("F"), labels, 1.0)
    assert example.exact_corner_mask[1:-1].all()
    assert example.exact_corner_mask[-1].tolist() == [name != "anterior_inferior" for name in labels.view.corner_names]
