"""The finder's losses: centres as a heat map, their offsets and sizes, scale, and smear or not."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate

from agent.errors import UserError
from agent.models.bundle import FINDER, graph_file
from agent.system.parallel import core_count
from agent.vision import finder as layout
from training.augment.appearance import change_appearance
from training.augment.draws import Draws
from training.export import export_graph
from training.finder.network import Finder
from training.finder.scenes import SIDE, Scenes
from training.job import Job
from training.loop import mixed_precision, optimise, parameter_groups, training_device
from training.recipe import FinderRecipe
from training.restore import restore_convolutions

COUNTED_SHARE = 0.3  # of a cell in view; with less, the network may answer either way
IGNORED_SHARE = 0.08
RESTORING_SCENES = 128


def render(batch: dict[str, Tensor], strength: float) -> Tensor:
    plain, stained, visible = (batch["layers"].permute(0, 3, 1, 2) / 255).split([3, 1, 1], dim=1)
    is_smear, restained = batch["facts"][:, 2:, None, None].split(1, dim=1)
    images = change_appearance(plain, stained, layout.UM_PER_PX, strength, restained)
    keep_plain = (1 - is_smear) * Draws(images).chance(0.6)
    images = torch.lerp(images, plain, keep_plain) * visible
    return images.contiguous(memory_format=torch.channels_last)


def detection_loss(maps: Tensor, cells: Tensor, detecting: Tensor) -> Tensor:
    """Focal loss on a Gaussian at each centre (Zhou et al., Objects as Points)."""
    x, y, diameter, share = (value[:, :, None, None] for value in cells.unbind(2))
    grid = torch.arange(SIDE // layout.STRIDE, device=maps.device) + 0.5
    right, down = x / layout.STRIDE - grid, y / layout.STRIDE - grid[:, None]
    sigma = (diameter / layout.STRIDE / 6).clamp(min=0.6)
    counted = (share >= COUNTED_SHARE) * detecting.view(-1, 1, 1, 1)
    bumps = torch.exp(-(right**2 + down**2) / (2 * sigma**2))
    is_centre = ((right.abs() <= 0.5) * (down.abs() <= 0.5) * counted).amax(1)
    doubtful = ((bumps > 0.05) * (share > IGNORED_SHARE) * (share < COUNTED_SHARE)).any(1)
    background = (1 - is_centre) * ~doubtful * detecting.view(-1, 1, 1)
    background = background * (1 - (bumps * counted).amax(1)) ** 4

    logit = maps[:, layout.CENTRE]
    score = logit.sigmoid()
    heat = is_centre * (1 - score) ** 2 * functional.softplus(-logit)
    heat = heat + background * score**2 * functional.softplus(logit)

    size = (diameter.clamp(min=1) / layout.TYPICAL_DIAMETER_PX).log()
    error = (maps[:, None, layout.OFFSET_X] - right).abs()
    error = error + (maps[:, None, layout.OFFSET_Y] - down).abs()
    error = error + 2 * (maps[:, None, layout.DIAMETER] - size).abs()
    near = bumps * (bumps > 0.2) * counted
    return heat.sum() / (is_centre.sum() + 1) + 0.5 * (error * near).sum() / (near.sum() + 1)


def measuring_loss(maps: Tensor, um_per_px: Tensor, is_smear: Tensor) -> Tensor:
    scale, precision, smear = (
        maps[:, channel].flatten(1)
        for channel in (layout.SCALE, layout.SCALE_PRECISION, layout.SMEAR)
    )
    truth = (um_per_px / layout.UM_PER_PX).log()
    local = ((scale - truth[:, None]).abs() * precision.exp() - precision).mean(1)
    weights = torch.softmax(2 * precision.detach(), dim=1)
    pooled = ((scale * weights).sum(1) - truth).abs()
    smear_loss = functional.binary_cross_entropy_with_logits((smear * weights).sum(1), is_smear)
    # Where there is no smear the scale is unknowable, and the precision learns that.
    return 0.1 * local.mean() + (pooled * is_smear).mean() + smear_loss


def fit_finder(scenes: Scenes, recipe: FinderRecipe, job: Job) -> Finder:
    device = training_device()
    torch.manual_seed(0)
    finder = Finder().to(device)
    if job.refine:
        first = default_collate([scenes[index] for index in range(RESTORING_SCENES)])
        images = render(first, recipe.augmentation).to(device)
        restore_convolutions(finder, job.base.bundle.graph(FINDER), images)
    finder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    batches: Iterator[dict[str, Tensor]] | None = None

    def losses(step: int) -> Iterator[Tensor]:
        nonlocal batches
        if batches is None:
            seeds = range(step * recipe.batch, recipe.steps * recipe.batch)
            workers = max(core_count() - 3, 0)
            batches = iter(DataLoader(scenes, recipe.batch, sampler=seeds, num_workers=workers))  # type: ignore[arg-type]
        batch = {name: values.to(device) for name, values in next(batches).items()}
        um_per_px, detecting, is_smear, _ = batch["facts"].unbind(1)
        images = render(batch, recipe.augmentation)
        with mixed_precision(device):
            maps = finder(images).float()
        yield detection_loss(maps, batch["cells"], detecting) + measuring_loss(
            maps, um_per_px, is_smear
        )

    optimise(
        "finder",
        finder,
        parameter_groups(finder, recipe.rate, recipe.weight_decay),
        steps=recipe.steps,
        losses=losses,
        checkpoint=job.work / "finder.pt",
    )
    return finder


def train_finder(recipe: FinderRecipe, job: Job) -> str:
    """A copy of the starting bundle with a new finder."""
    if not job.dataset.fields:
        raise UserError("the finder needs whole frames: add rows with a path and no label")
    finder = fit_finder(Scenes(job.sources, job.dataset.fields), recipe, job)
    files = {graph_file(FINDER): export_graph(finder, SIDE, any_size=True)}
    return job.write_extended(recipe, {}, files, inherits=()).id
