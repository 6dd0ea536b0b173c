"""The X-ray body detector, corner refiner and hip locator: the first stages of a ResNet-18 with a light decoder."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from spinemap.models.specs import XrayNetworkSpec
from spinemap.training.trainable import Batch, TrainableNetwork, has_native_bfloat16
from spinemap.training.xray.intensity_augmentation import augment_intensity
from spinemap.training.xray.spatial_augmentation import apply_warp
from spinemap.training.xray.specs import DETECTOR_SPEC, HIP_LOCATOR_SPEC, REFINER_SPEC
from spinemap.training.xray.targets import build_detector_targets, compute_listhesis_targets

IMAGENET_MODEL = "timm/resnet18.a1_in1k"
IMAGENET_CHANNEL_COUNTS = (64, 128, 256)
CONTEXT_CHANNEL_COUNT = 128
CONTEXT_DILATIONS = (1, 2, 3)  # the receptive field must span the whole spine for levels to be counted
TYPICAL_LISTHESIS_ERROR = 0.05  # in endplate lengths; it scales the outputs of an untrained listhesis head
LABEL_SMOOTHING = 0.03  # manual level labels are sometimes off by one


def _build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        stride,
        (dilation * (kernel_size // 2), kernel_size // 2),
        (dilation, 1),
        bias=False,
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class _ResidualBlock2D(nn.Module):
    """A residual block whose attribute names match the ImageNet state dict."""

    def __init__(self, in_channels: int, out_channels: int, dilation: int = 1) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.conv1, self.bn1, _ = _build_conv_block(in_channels, out_channels, 3, stride, dilation)
        self.conv2, self.bn2, _ = _build_conv_block(out_channels, out_channels)
        self.downsample = _build_conv_block(in_channels, out_channels, 1, stride)[:2] if stride > 1 else nn.Identity()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(features)).relu())) + self.downsample(features)).relu()


def _normalize_local_contrast(images: torch.Tensor) -> torch.Tensor:
    """Normalise each pixel by the local mean and mean absolute deviation, for invariance to exposure."""

    def compute_local_mean(values: torch.Tensor) -> torch.Tensor:
        smooth = functional.avg_pool2d(functional.avg_pool2d(values, 8), 5, 1, 2, count_include_pad=False)
        return functional.interpolate(smooth, scale_factor=8, mode="bilinear")

    detail = images - compute_local_mean(images)
    return detail / (compute_local_mean(detail.abs()) + 0.012)


class _XrayNetwork(TrainableNetwork):
    spec: XrayNetworkSpec

    def __init__(self, spec: XrayNetworkSpec, decoder_width: int, stage_count: int, with_context: bool = False) -> None:
        super().__init__()
        self.spec = spec
        widths = list(IMAGENET_CHANNEL_COUNTS[:stage_count])
        self.conv1, self.bn1, _ = _build_conv_block(1, widths[0], 7, 2)
        self.layers = nn.ModuleList(
            nn.Sequential(_ResidualBlock2D(in_channels, out_channels), _ResidualBlock2D(out_channels, out_channels))
            for in_channels, out_channels in pairwise((64, *widths))
        )
        if with_context:
            dilated_blocks = [
                _ResidualBlock2D(CONTEXT_CHANNEL_COUNT, CONTEXT_CHANNEL_COUNT, dilation)
                for dilation in CONTEXT_DILATIONS
            ]
            self.layers.append(nn.Sequential(_ResidualBlock2D(widths[-1], CONTEXT_CHANNEL_COUNT), *dilated_blocks))
            widths.append(CONTEXT_CHANNEL_COUNT)
        self.lateral = nn.ModuleList(_build_conv_block(width, decoder_width, 1) for width in widths)
        self.decode = nn.ModuleList(_build_conv_block(decoder_width, decoder_width) for _ in widths[1:])
        self.head = nn.Conv2d(decoder_width, spec.channel_count, 1)

    def load_imagenet_weights(self) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        weights = load_file(hf_hub_download(IMAGENET_MODEL, "model.safetensors"))
        weights["conv1.weight"] = weights["conv1.weight"].sum(dim=1, keepdim=True)
        for stage in range(len(IMAGENET_CHANNEL_COUNTS)):
            weights = {name.replace(f"layer{stage + 1}.", f"layers.{stage}."): value for name, value in weights.items()}
        self.load_encoder_weights(weights)

    def load_encoder_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        encoder_weights = {
            name: value for name, value in weights.items() if name.startswith(("conv1", "bn1", "layers"))
        }
        self.load_state_dict(encoder_weights, strict=False)

    def compute_maps(self, images: torch.Tensor) -> torch.Tensor:
        contrast = _normalize_local_contrast(images)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.training and has_native_bfloat16(images)):
            features = functional.max_pool2d(self.bn1(self.conv1(contrast)).relu(), 3, 2, 1)
            stages = []
            for layer, lateral in zip(self.layers, self.lateral, strict=True):
                features = layer(features)
                stages.append(lateral(features))
            features = stages.pop()
            for decode in self.decode:
                features = decode(stages.pop() + functional.interpolate(features, scale_factor=2, mode="nearest"))
        return self.head(features.float())  # half precision would round the corners


@torch.no_grad()
def _augment_batch(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    images, corners = apply_warp(batch)
    return augment_intensity(images, batch), corners


def _compute_expected_points(probabilities: torch.Tensor, spec: XrayNetworkSpec) -> torch.Tensor:
    """Return the mean (x, y) in crop pixels of each flattened heatmap in `probabilities` (soft argmax)."""
    axis = torch.arange(spec.output_stride / 2, spec.crop_size_px, spec.output_stride, device=probabilities.device)
    return probabilities @ torch.stack([axis.repeat(len(axis)), axis.repeat_interleave(len(axis))], dim=1)


def _decode_points(probabilities: torch.Tensor, log_error_maps: torch.Tensor, spec: XrayNetworkSpec) -> torch.Tensor:
    """Return [batch, point, (x, y, uncertainty)]; the uncertainty is half the output stride plus the error, in px."""
    log_errors = (probabilities.detach() * log_error_maps).sum(dim=2, keepdim=True)
    uncertainties = spec.output_stride / 2 + log_errors.clamp(-3, 4).exp()
    return torch.cat([_compute_expected_points(probabilities, spec), uncertainties], dim=2)


def _compute_error_prediction_loss(errors: torch.Tensor, predicted_errors: torch.Tensor) -> torch.Tensor:
    """Return the Laplace negative log-likelihood, which is minimal when `predicted_errors` are the mean `errors`."""
    return errors.detach() / predicted_errors + predicted_errors.log()


def _compute_weighted_mean(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (values * weights).sum() / (weights.sum() + 1)


class BodyDetector(_XrayNetwork):
    """A network that predicts body centroids, corners and levels, and the view class of the image."""

    output_names = ("maps",)
    example_input_shape = (1, 1, 4 * DETECTOR_SPEC.input_size_multiple, 4 * DETECTOR_SPEC.input_size_multiple)

    def __init__(self) -> None:
        super().__init__(DETECTOR_SPEC, 64, stage_count=3, with_context=True)
        self.loss_weights = {"heat": 1.5, "level": 0.7, "offsets": 4.0, "look": 0.3}
        assert self.head.bias is not None
        self.head.bias.data[DETECTOR_SPEC.get_channel_slice("heat")] = -4  # nearly every output pixel is background

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the dense output maps for a batch of `images`."""
        return self.compute_maps(images)

    def compute_loss_terms(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Compute the loss terms on `batch`."""
        images, corners = _augment_batch(batch)
        maps = self(images)
        targets = build_detector_targets(corners, batch, maps)
        heat_logits, level_logits, offsets, view_logits = maps.flatten(2).split(
            list(DETECTOR_SPEC.output_channels.values()), dim=1
        )

        # Focal weighting keeps the many easy background pixels from dominating the loss.
        focal_weights = (heat_logits[:, 0].sigmoid() - targets["heat"]).square() * targets["known"]
        heatmap_loss = functional.binary_cross_entropy_with_logits(heat_logits[:, 0], targets["heat"], reduction="none")
        level_loss = functional.cross_entropy(
            level_logits, targets["level"], reduction="none", label_smoothing=LABEL_SMOOTHING
        )
        residuals = (offsets.transpose(1, 2).unflatten(2, (4, 2)) - targets["offsets"]).abs().mean(dim=3)
        view_targets = batch["look"].long()[:, None].expand_as(targets["level"])
        view_loss = functional.cross_entropy(view_logits, view_targets, reduction="none")
        upright_weights = batch["upright"][:, None].expand_as(view_loss)
        return {
            "heat": 4 * (heatmap_loss * focal_weights).sum() / (targets["heat"].sum() + 20),
            "level": _compute_weighted_mean(level_loss, targets["level_weight"]),
            "offsets": _compute_weighted_mean(residuals / targets["size"][..., None], targets["offset_weight"]),
            "look": _compute_weighted_mean(view_loss, upright_weights)
            + _compute_weighted_mean(view_loss, targets["near"]) / 2,
        }


class CornerRefiner(_XrayNetwork):
    """A network that predicts each corner of a body as the mean of a heatmap, and the listhesis of the body.

    The listhesis comes from one crop that shows both sides of the disc, so errors that the two sides share cancel.

    Args:
        spec: The specification. That of a model of release 0.2.0 has no listhesis channels.
    """

    example_input_shape = (1, 1, REFINER_SPEC.crop_size_px, REFINER_SPEC.crop_size_px)

    def __init__(self, spec: XrayNetworkSpec = REFINER_SPEC) -> None:
        super().__init__(spec, 48, stage_count=3)
        self.output_names = ("corners",)
        self.loss_weights = {"error": 10.0, "tilt": 5.0, "misjudged": 0.1}
        if "listhesis" in spec.output_channels:
            self.output_names += ("listhesis", "caudal_corners")
            self.loss_weights |= {"listhesis": 6.0, "caudal_error": 3.0, "listhesis_misjudged": 0.1}

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the outputs for a batch of single-body crops `images`.

        The corners are [batch, corner, (x, y, uncertainty)]. The listhesis is [batch, (value, mean error)], as a
        fraction of the superior endplate below, whose anterior and posterior ends are the last output.
        """
        maps = self.compute_maps(images).flatten(2)
        probabilities = maps[:, self.spec.get_channel_slice("corners")].softmax(dim=2)
        corners = _decode_points(probabilities, maps[:, self.spec.get_channel_slice("errors")], self.spec)
        if "listhesis" not in self.spec.output_channels:
            return (corners,)
        caudal_logits, scalar_maps = maps[:, self.spec.get_channel_slice("listhesis")].split(2, dim=1)
        caudal_probabilities = caudal_logits.softmax(dim=2)
        caudal_corners = _compute_expected_points(caudal_probabilities, self.spec)
        pooling_weights = (probabilities[:, 2:3] + caudal_probabilities[:, 1:]).detach() / 2
        correction, log_error = (pooling_weights * scalar_maps).sum(dim=2).unbind(dim=1)
        endplate = (caudal_corners[:, 0] - caudal_corners[:, 1]).detach()
        squared_length = endplate.square().sum(dim=1).clamp(min=(self.spec.body_width_px / 2) ** 2)
        offset = ((corners[:, 2, :2] - caudal_corners[:, 1]) * endplate).sum(dim=1) / squared_length
        listhesis = [
            offset + TYPICAL_LISTHESIS_ERROR * correction,
            TYPICAL_LISTHESIS_ERROR * log_error.clamp(-3, 3).exp(),
        ]
        return corners, torch.stack(listhesis, dim=1), caudal_corners

    def compute_loss_terms(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Compute the loss terms on `batch`, whose corners are those of the body and then those of the body below."""
        images, corners = _augment_batch(batch)
        (predictions, *listhesis_outputs), exact_corner_mask = self(images), batch["placed"]
        residuals = (predictions[..., :2] - corners[:, :4]) / self.spec.body_width_px
        errors = residuals.norm(dim=2)
        predicted_errors = (predictions[..., 2] - self.spec.output_stride / 2) / self.spec.body_width_px
        tilt_errors = (residuals[:, ::2, 1] - residuals[:, 1::2, 1]).abs()  # all angles depend on the endplate tilts
        terms = {
            "error": _compute_weighted_mean(errors, exact_corner_mask),
            "tilt": _compute_weighted_mean(tilt_errors, exact_corner_mask[:, ::2]),
            "misjudged": _compute_weighted_mean(
                _compute_error_prediction_loss(errors, predicted_errors), exact_corner_mask
            ),
        }
        if not listhesis_outputs:
            return terms
        (listhesis, caudal_corners), weights = listhesis_outputs, batch["has_listhesis"]
        listhesis_errors = (listhesis[:, 0] - compute_listhesis_targets(corners)).abs()
        caudal_errors = (caudal_corners - corners[:, 4:6]).norm(dim=2).mean(dim=1) / self.spec.body_width_px
        return terms | {
            "listhesis": _compute_weighted_mean(listhesis_errors, weights),
            "caudal_error": _compute_weighted_mean(caudal_errors, weights),
            "listhesis_misjudged": _compute_weighted_mean(
                _compute_error_prediction_loss(listhesis_errors, listhesis[:, 1]), weights
            ),
        }


class HipLocator(_XrayNetwork):
    """A network that predicts the centres of the two femoral heads on a lateral radiograph, in either order."""

    output_names = ("centres",)
    example_input_shape = (1, 1, HIP_LOCATOR_SPEC.crop_size_px, HIP_LOCATOR_SPEC.crop_size_px)

    def __init__(self) -> None:
        super().__init__(HIP_LOCATOR_SPEC, 48, stage_count=2)
        self.loss_weights = {"error": 2.0, "misjudged": 0.1}

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return [batch, femoral head, (x, y, uncertainty)] for a batch of pelvis crops `images`."""
        logits, log_error_maps = self.compute_maps(images).flatten(2).split(2, dim=1)
        return _decode_points(logits.softmax(dim=2), log_error_maps, self.spec)

    def compute_loss_terms(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Compute the loss terms on `batch`, for the pairing of the two heads that fits better."""
        images, centers = _augment_batch(batch)
        predictions = self(images)
        direct, swapped = ((predictions[..., :2] - targets).norm(dim=2) for targets in (centers, centers.flip(1)))
        errors = torch.where((direct.sum(1) <= swapped.sum(1))[:, None], direct, swapped)
        predicted_errors = predictions[..., 2] - self.spec.output_stride / 2
        return {
            "error": errors.mean() / self.spec.body_width_px,
            "misjudged": _compute_error_prediction_loss(errors, predicted_errors).mean(),
        }
