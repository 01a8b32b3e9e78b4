"""The classifying networks, in the shape that a bundle stores: a trunk and a small head."""

from pathlib import Path
from typing import Any, Literal

import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from training.loop import console

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
BACKGROUND_LEVEL = 0.9


def white_balance(images: Tensor) -> Tensor:
    """Scale each channel so that the slide's background, the brightest part, is a light grey."""
    patches = functional.avg_pool2d(images, 8).flatten(2)
    brightness = patches.mean(1, keepdim=True)
    weights = torch.softmax(30 * brightness / (brightness.amax(2, keepdim=True) + 0.02), dim=2)
    background = (patches * weights).sum(2)[:, :, None, None]
    return (images * (BACKGROUND_LEVEL / (background + 0.02))).clamp(max=1.2)


class DepthwiseConv2d(nn.Conv2d):
    """Stays in FP32 on a CPU, whose BF16 kernel for its gradient is several times slower."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.is_cuda or maps.dtype == torch.float32:
            return super().forward(maps)
        with torch.autocast("cpu", enabled=False):
            return super().forward(maps.float()).to(maps.dtype)


class Trunk(nn.Module):
    """RGB in 0..1 to the last feature map. Colour is normalised here, so it is in the graph."""

    mean: Tensor
    std: Tensor

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers
        for layer in layers.modules():
            if type(layer) is nn.Conv2d and layer.groups > 1:
                layer.__class__ = DepthwiseConv2d
        self.margin_px = 0  # cut from each side of the crop
        self.side_px: int | None = None  # to which the rest is resized
        self.register_buffer("mean", torch.tensor(MEAN).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(STD).view(1, 3, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            images = (white_balance(images) - self.mean) / self.std
        if margin := self.margin_px:
            images = images[:, :, margin:-margin, margin:-margin]
        if self.side_px:
            images = functional.interpolate(images, (self.side_px,) * 2, mode="bilinear")
        return images

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(self.normalise(images))


class CellNetwork(nn.Module):
    """Trunk, mean pooling, the architecture's own hidden layer if any, dropout, and logits."""

    def __init__(
        self, layers: nn.Module, width: int, hidden: nn.Linear | None, dropout: float, classes: int
    ) -> None:
        super().__init__()
        self.trunk = Trunk(layers)
        self.hidden = hidden
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden.out_features if hidden else width, classes)

    @property
    def hidden_activation(self) -> Literal["hardswish"] | None:
        return "hardswish" if self.hidden else None

    def embed(self, images: Tensor) -> Tensor:
        features = self.trunk(images).mean(dim=(2, 3))
        return functional.hardswish(self.hidden(features)) if self.hidden else features

    def forward(self, images: Tensor) -> Tensor:
        return self.output(self.dropout(self.embed(images)))


class TimmFeatures(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.forward_features(images)


class TransformerFeatures(TimmFeatures):
    """The class token and the mean patch token, as a 1×1 map."""

    def forward(self, images: Tensor) -> Tensor:
        size = self.model.patch_embed.img_size
        tokens = super().forward(functional.interpolate(images, size, mode="bilinear"))
        patches = tokens[:, self.model.num_prefix_tokens :]
        return torch.cat([tokens[:, 0], patches.mean(1)], dim=1)[:, :, None, None]


def load_into_resnet(resnet: nn.Module, weights: str) -> None:
    """A shallower ResNet's weights will do: timm starts each further block as an identity."""
    file = weights if Path(weights).is_file() else hf_hub_download(weights, "model.safetensors")
    state = {key: value for key, value in load_file(file).items() if not key.startswith("fc.")}
    missing, foreign = resnet.load_state_dict(state, strict=False)
    if foreign or not state:
        raise ValueError("its layers are not those of a ResNet from timm or torchvision")
    if added := sum(key.endswith(".conv1.weight") for key in missing):
        console.print(f"{weights} is shallower: {added} added blocks start as identities")


def build_network(
    architecture: str,
    classes: int,
    dropout: float,
    weights: str | None = None,
    options: dict[str, Any] | None = None,
) -> CellNetwork:
    """`weights` is a Hugging Face model id, a safetensors file, or None for random weights."""
    if architecture.startswith("shufflenet"):
        shuffle = torchvision.models.get_model(architecture)
        layers = nn.Sequential(*list(shuffle.children())[:-1])
        return CellNetwork(layers, shuffle.fc.in_features, None, dropout, classes)

    if architecture.startswith("resnet"):
        resnet: Any = timm.create_model(architecture, num_classes=0, **(options or {}))
        if weights:
            load_into_resnet(resnet, weights)
        stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        layers = nn.Sequential(stem, resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4)
        return CellNetwork(layers, resnet.num_features, None, dropout, classes)

    source = {"file": weights} if weights and Path(weights).is_file() else {"hf_hub_id": weights}
    model: Any = timm.create_model(
        architecture,
        pretrained=weights is not None,
        pretrained_cfg_overlay=source if weights else None,
        num_classes=0,
        **(options or {}),
    )
    if architecture.startswith("vit"):
        return CellNetwork(TransformerFeatures(model), 2 * model.embed_dim, None, dropout, classes)
    hidden = None
    if architecture.startswith("mobilenetv3"):
        # Its last 1×1 convolution follows the pooling, so it belongs to the head.
        convolution, model.conv_head = model.conv_head, nn.Identity()
        hidden = nn.Linear(convolution.in_channels, convolution.out_channels)
        hidden.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias})
    return CellNetwork(TimmFeatures(model), model.num_features, hidden, dropout, classes)
