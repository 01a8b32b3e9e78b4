"""The `bcgan` recipe: one class-conditional convolutional GAN, and the images that it draws."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import simplejpeg
import torch
from torch import Tensor, nn
from torch.nn import functional

from agent.datasets.synthetic import SYNTHETIC_PX, marked
from training.job import Job
from training.loop import optimise
from training.recipe import BcganRecipe
from training.sampling import BatchSampler, with_taught_classes

NOISE = 96
SMALLEST_PX = 4
SLOPE = 0.2
DROPOUT = 0.1
ADAM_BETAS = (0.5, 0.999)
VARIETY_WEIGHT = 10
JPEG_QUALITY = 95


class Generator(nn.Module):
    def __init__(self, classes: int, widths: list[int]) -> None:
        super().__init__()
        self.labels = nn.Embedding(classes, NOISE)
        nn.init.normal_(self.labels.weight, std=0.3)
        self.layers = nn.Sequential(
            nn.Linear(2 * NOISE, widths[0] * SMALLEST_PX**2),
            nn.Unflatten(1, (widths[0], SMALLEST_PX, SMALLEST_PX)),
        )
        for wide, narrow in pairwise([*widths, 3]):
            doubling = nn.ConvTranspose2d(wide, narrow, 6, 2, 2)
            self.layers.extend([nn.BatchNorm2d(wide), nn.LeakyReLU(SLOPE), doubling])

    def forward(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), NOISE, device=labels.device)
        return self.layers(torch.hstack([noise, self.labels(labels)])).sigmoid()


class Critic(nn.Module):
    """Says whether an image is a real cell of each class."""

    def __init__(self, classes: int, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for narrow, wide in pairwise([3, *widths]):
            # Spectral norm, as batch norm here would let a batch's statistics give it away.
            halving = nn.utils.parametrizations.spectral_norm(nn.Conv2d(narrow, wide, 5, 2, 2))
            self.layers.extend([halving, nn.LeakyReLU(SLOPE), nn.Dropout2d(DROPOUT)])
        self.layers.extend([nn.Flatten(), nn.Linear(widths[-1] * SMALLEST_PX**2, classes + 1)])

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        scores = self.layers(4 * images - 3)
        return scores[:, -1] + scores.gather(1, labels[:, None])[:, 0]


def variety(images: Tensor) -> Tensor:
    """How much each image of the first half differs from its partner in the second."""
    first, second = functional.avg_pool2d(images, 4).chunk(2)
    return (first - second).abs().mean(dim=(1, 2, 3))


def train_bcgan(recipe: BcganRecipe, job: Job) -> str:
    recipe = with_taught_classes(recipe, job.sources)
    sampler = BatchSampler(job.sources, recipe)
    torch.manual_seed(0)
    widths = [recipe.width << n for n in range((recipe.input_px // SMALLEST_PX).bit_length() - 1)]
    generator = Generator(len(recipe.classes), widths[::-1]).to(sampler.device)
    critic = Critic(len(recipe.classes), widths).to(sampler.device)

    def losses(_step: int) -> Iterator[Tensor]:
        rows = torch.multinomial(sampler.chances, sampler.batch // 2, replacement=True)
        labels = sampler.admitted[rows].float().multinomial(1)[:, 0].repeat(2)
        upright = sampler.plain(rows).rot90(int(torch.randint(4, ())), (2, 3))
        real, drawn = torch.cat([upright, upright.rot90(1, (2, 3))]), generator(labels)
        # Left alone, the generator settles on one picture a class.
        sameness = (variety(real) - variety(drawn)).relu().mean()
        critic.requires_grad_(False)
        yield functional.softplus(-critic(drawn, labels)).mean() + VARIETY_WEIGHT * sameness
        critic.requires_grad_(True)
        on_real, on_drawn = critic(torch.cat([real, drawn.detach()]), labels.repeat(2)).chunk(2)
        yield (functional.softplus(-on_real) + functional.softplus(on_drawn)).mean()

    both = nn.ModuleList([generator, critic])
    group = {"params": both.parameters(), "lr": recipe.rate, "betas": ADAM_BETAS, "weight_decay": 0}
    optimise(
        "bcgan",
        both,
        [group],
        steps=sampler.steps(recipe.epochs),
        losses=losses,
        checkpoint=job.work / "bcgan.pt",
    )
    torch.manual_seed(0)
    for index, name in enumerate(recipe.classes):
        labels = torch.full((recipe.images_per_class,), index, device=sampler.device)
        write_images(generator, labels, job.out / name)
    return f"{recipe.images_per_class} synthetic images of each of {len(recipe.classes)} classes"


@torch.no_grad()
def write_images(generator: Generator, labels: Tensor, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    batches = (
        functional.interpolate(generator(part), (SYNTHETIC_PX,) * 2, mode="bicubic")
        for part in labels.split(64)
    )
    for number, image in enumerate(image for batch in batches for image in batch):
        pixels = (255 * image.clamp(0, 1)).round().byte().permute(1, 2, 0).contiguous()
        jpeg = simplejpeg.encode_jpeg(pixels.cpu().numpy(), JPEG_QUALITY)
        (folder / f"synthetic-{number:05}.jpg").write_bytes(marked(jpeg))
