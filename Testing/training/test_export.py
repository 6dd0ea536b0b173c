import numpy as np
import pytest
import torch

from spinemap.core.geometry import BoundingBox, IsotropicGrid
from spinemap.ct.model import CtModel
from spinemap.ct.segmentation.preprocessing import preprocess_scan
from spinemap.models.model import Model
from spinemap.training.ct.recipe import load_trainable_networks
from spinemap.training.export import load_onnx_weights
from spinemap.training.xray.networks import BodyDetector, CornerRefiner, HipLocator


@pytest.mark.parametrize("name", ["segmenter", "locator"])
def test_quantized_vnet_masks_match_torch(chest, name):
    model = CtModel()
    spec = model.specs[name]
    central_box = BoundingBox.from_mask(chest > 300).add_margin(-np.array([60, 20, 100]) / spec.spacing_mm)
    batch = spec.apply_windows(
        preprocess_scan(chest, IsotropicGrid.from_bounding_box(central_box, spec.spacing_mm, spec.input_size_multiple))
    )[None]
    with torch.no_grad():
        torch_mask = (
            load_trainable_networks(model)[name]
            .eval()(torch.from_numpy(batch))[0][:, spec.get_channel_slice("spine")]
            .numpy()
            > 0
        )
    onnx_mask = model.load_network(name)(batch)[0][:, spec.get_channel_slice("spine")] > 0
    assert torch_mask.sum() > 1000
    assert 2 * (torch_mask & onnx_mask).sum() / (torch_mask.sum() + onnx_mask.sum()) > 0.98


@pytest.mark.parametrize("name", ["ribs", "detector", "refiner", "hips"])
def test_shipped_onnx_weights_load_into_torch_and_agree(name):
    xray_networks = {"detector": BodyDetector, "refiner": CornerRefiner, "hips": HipLocator}
    kind = "xray" if name in xray_networks else "ct"
    if kind == "ct":
        network = load_trainable_networks(CtModel())[name].eval()
    else:
        network = xray_networks[name]().load_exported_weights(load_onnx_weights(Model(kind), name)).eval()
    batch = torch.rand(network.example_input_shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = network(batch)
    outputs = Model(kind).load_network(name)(batch.numpy())
    for output, expected_output in zip(outputs, expected if isinstance(expected, tuple) else [expected], strict=True):
        np.testing.assert_allclose(output, expected_output, atol=5e-3, rtol=1e-3)
