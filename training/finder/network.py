"""The finder: a small fully convolutional network. `agent.vision.finder` reads its output."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from agent.vision.finder import CENTRE, SMEAR


def convolution(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def flatten_illumination(images: Tensor) -> Tensor:
    """Divide by the local background, which removes casts and vignetting."""
    brightest = functional.max_pool2d(functional.avg_pool2d(images, 2), 8)
    background = functional.max_pool2d(brightest, 5, 1, 2)
    return images * functional.interpolate(1 / (background + 0.04), scale_factor=16.0)


def density_off_red_cell_hue(flat: Tensor, images: Tensor) -> Tensor:
    """The optical density that the hue of the surrounding red cells leaves unexplained.

    It is near zero on a red cell of any colour and darkness, and not on a nucleus.
    """
    lit = (20 * images.mean(1, keepdim=True) - 1).clamp(0, 1)
    density = -(flat + 0.05).log() * lit
    # Every stained pixel has one vote, however dark, so that nuclei count by their area alone.
    votes = density / (_length(density) + 0.15)
    hue = functional.avg_pool2d(functional.avg_pool2d(votes, 16), 7, 1, 3)
    hue = functional.interpolate(hue / _length(hue), scale_factor=16.0)
    return density - hue * (density * hue).sum(1, keepdim=True)


def _length(colours: Tensor) -> Tensor:
    return ((colours * colours).sum(1, keepdim=True) + 1e-6).sqrt()


class Finder(nn.Module):
    """RGB in 0..1, with sides that are multiples of 16, to maps at a quarter of that size."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            convolution(6, 16, 2, size=4), convolution(16, 32, 2, size=4), convolution(32, 32)
        )
        self.middle = nn.Sequential(convolution(32, 48, 2, size=4), convolution(48, 48))
        self.coarse = nn.Sequential(
            convolution(48, 64, 2, size=4), convolution(64, 64), convolution(64, 48, size=1)
        )
        self.middle_merge = convolution(48, 32)
        self.fine_merge = convolution(32, 32)
        self.output = nn.Conv2d(32, SMEAR + 1, 1)
        with torch.no_grad():
            self.output.get_parameter("bias")[CENTRE] = -4  # cells are rare

    def forward(self, images: Tensor) -> Tensor:
        flat = flatten_illumination(images)
        fine = self.fine(4 * torch.cat([flat - 0.7, density_off_red_cell_hue(flat, images)], dim=1))
        middle = self.middle(fine)
        middle = middle + functional.interpolate(self.coarse(middle), scale_factor=2.0)
        fine = fine + functional.interpolate(self.middle_merge(middle), scale_factor=2.0)
        return self.output(self.fine_merge(fine))
