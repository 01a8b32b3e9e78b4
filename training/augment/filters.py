"""Image operations with their own parameters for each image of a batch."""

import math

import torch
from torch import Tensor


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Gaussian blur of square images, as two matrix products. `sigma` is in pixels."""
    position = torch.arange(images.shape[-1], device=images.device)
    distance = (position[:, None] - position) ** 2
    # Far weights are floored: denormal numbers would slow a CPU many times over.
    kernel = torch.softmax((-distance / (2 * sigma.clamp(min=0.1) ** 2)).clamp(min=-30), dim=-1)
    return kernel @ images @ kernel.mT


def luma(images: Tensor) -> Tensor:
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def ramp(images: Tensor, angle: Tensor) -> Tensor:
    """Distance from the centre along `angle`; 1 is half the side."""
    position = torch.linspace(-1, 1, images.shape[-1], device=images.device)
    return position * angle.cos() + position[:, None] * angle.sin()


def quantise_blocks(images: Tensor, step: Tensor) -> Tensor:
    """JPEG's loss: round each 8×8 block's cosine coefficients, the fine ones more coarsely."""
    position = torch.arange(images.shape[-1], device=images.device)
    within, block = position % 8, position // 8
    basis = torch.cos(math.pi / 8 * within[:, None] * (within + 0.5)) * (block[:, None] == block)
    basis = basis / basis.norm(dim=1, keepdim=True)
    steps = step * (1 + 0.5 * (within[:, None] + within)) + 1e-5
    return basis.T @ ((basis @ images @ basis.T / steps).round() * steps) @ basis
