"""Fitting classifiers to augmented crops, alone or under a teacher."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agent.errors import UserError
from agent.models.classes import admits, reported_class
from training.augment.crops import CropMaker
from training.loop import mixed_precision, optimise, parameter_groups, training_device
from training.networks import CellNetwork, build_network
from training.recipe import ClassifierRecipe, NetworkRecipe
from training.sources import Sources

SMOOTHING = 0.02
TEACHER_TEMPERATURE = 2.0
CPU_BATCH = 32  # larger batches gain a CPU nothing, and cost it memory and steps


class Lessons:
    """Draws batches of augmented crops, and scores answers against their labels."""

    def __init__(self, sources: Sources, recipe: ClassifierRecipe) -> None:
        self.device = device = training_device()
        self._sources = sources
        self._crops = CropMaker(recipe.crop_um, recipe.input_px, recipe.augmentation)
        self._pixels = torch.from_numpy(sources.pixels).to(device)
        self._alone = torch.tensor(sources.alone, device=device).float()
        labels, label_of_row = np.unique(sources.labels, return_inverse=True)
        # A coarse label admits every class below it.
        admitted = np.array([[admits(label, c) for c in recipe.classes] for label in labels])
        self._admitted = torch.tensor(admitted[label_of_row], device=device)
        self._reported = np.array([reported_class(name) for name in recipe.classes])
        noise = [recipe.label_noise.get(site, 0) for site in sources.sites]
        self._noise = torch.tensor(noise, device=device).float()

        self._usable = admitted[label_of_row].any(1)
        training = self._usable & (sources.splits == "train")
        self.count = int(training.sum())
        self.batch = min(recipe.batch, max(self.count, 2))
        if device.type == "cpu":
            self.batch = min(self.batch, CPU_BATCH)
        # Drawing each class by the square root of its size lifts rare ones without rote learning.
        group = admitted.argmax(1)[label_of_row]
        emphasis = np.array([recipe.class_weights.get(name, 1) for name in recipe.classes])[group]
        sizes = np.bincount(group, training)[group]
        self.chances = torch.tensor(training * emphasis / np.sqrt(sizes + 100), device=device)
        scenery = (sources.splits == "train") * np.where(
            sources.labels == "artefact", 25, sources.alone
        )
        self._scenery = torch.tensor(scenery + 1e-9 * training, device=device)

    def steps(self, epochs: float) -> int:
        return math.ceil(epochs * self.count / self.batch)

    def plain(self, rows: Tensor) -> Tensor:
        return self._crops.plain(self._pixels[rows])

    def draw(self) -> tuple[Tensor, Tensor]:
        """Images, and the rows that they show."""
        rows = torch.multinomial(self.chances, self.batch, replacement=True)
        scenery = torch.multinomial(self._scenery, self.batch, replacement=True)
        images = self._crops.augmented(self._pixels[rows], self._alone[rows], self._pixels[scenery])
        return images.contiguous(memory_format=torch.channels_last), rows

    def loss(self, logits: Tensor, rows: Tensor, smoothing: float = SMOOTHING) -> Tensor:
        log_p = logits.float().log_softmax(1)
        admitted = log_p.masked_fill(~self._admitted[rows], -math.inf).logsumexp(1)
        # Where a share of labels may be wrong, a very unlikely label stops pulling.
        likelihood = torch.logaddexp(admitted, (self._noise[rows] / log_p.shape[1]).log())
        return -(1 - smoothing) * likelihood.mean() - smoothing * log_p.mean()

    @torch.no_grad()
    def predict(self, network: nn.Module, rows: np.ndarray) -> np.ndarray:
        batches = torch.tensor(rows, device=self.device).split(self.batch)
        with mixed_precision(self.device):
            logits = [network(self.plain(batch)) for batch in batches]
        return torch.cat(logits).float().softmax(1).cpu().numpy()

    def validate(self, networks: Mapping[str, nn.Module]) -> str:
        rows = np.flatnonzero(self._usable & (self._sources.splits == "val"))
        if not len(rows):
            return "no validation cells"
        truth = self._reported[self._admitted[rows].cpu().numpy().argmax(1)]
        return "validation accuracy " + ", ".join(
            f"{name} {np.mean(self._reported[self.predict(network, rows).argmax(1)] == truth):.1%}"
            for name, network in networks.items()
        )


def new_network(recipe: NetworkRecipe, classes: int) -> CellNetwork:
    torch.manual_seed(0)
    try:
        return build_network(
            recipe.architecture, classes, recipe.dropout, recipe.weights, recipe.options
        )
    except Exception as error:  # the hub, timm and torch each have their own kinds
        source = recipe.weights or "random weights"
        raise UserError(f"cannot make {recipe.architecture} from {source}: {error}") from error


def fit_teacher(lessons: Lessons, recipe: ClassifierRecipe, work: Path) -> CellNetwork | None:
    if recipe.teacher is None:
        return None
    teacher = new_network(recipe.teacher, len(recipe.classes)).to(lessons.device)

    def losses(_step: int) -> Iterator[Tensor]:
        images, rows = lessons.draw()
        with mixed_precision(lessons.device):
            logits = teacher(images)
        yield lessons.loss(logits, rows)

    # The pretrained layers move slowly: their breadth is what the students are meant to inherit.
    rate, decay = recipe.teacher.rate, recipe.teacher.weight_decay
    optimise(
        "teacher",
        teacher,
        parameter_groups(teacher.trunk, rate, decay)
        + parameter_groups(teacher.output, 10 * rate, decay),
        steps=lessons.steps(recipe.teacher.length * recipe.epochs),
        losses=losses,
        validate=lambda: lessons.validate({"teacher": teacher}),
        checkpoint=work / "teacher.pt",
    )
    return teacher


def fit_members(
    lessons: Lessons,
    recipe: ClassifierRecipe,
    members: Mapping[str, CellNetwork],
    teacher: CellNetwork | None,
    checkpoint: Path,
) -> None:
    """The members share batches and a teacher's answers, but no weights and no gradients."""
    torch.manual_seed(0)
    width = teacher.output.in_features if teacher else 1
    projections = {name: nn.Linear(net.output.in_features, width) for name, net in members.items()}
    students = nn.ModuleDict(
        {name: nn.ModuleList([members[name], projections[name]]) for name in members}
    )
    students.to(lessons.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def losses(_step: int) -> Iterator[Tensor]:
        images, rows = lessons.draw()
        if teacher:
            with torch.no_grad(), mixed_precision(lessons.device):
                taught = teacher.embed(images).float()
                answers = (teacher.output(taught).float() / TEACHER_TEMPERATURE).softmax(1)
        for name, member in members.items():
            with mixed_precision(lessons.device):
                features = member.embed(images).float()
            logits = member.output(member.dropout(features))
            loss = lessons.loss(logits, rows)
            if teacher and recipe.teacher:
                log_p = (logits / TEACHER_TEMPERATURE).log_softmax(1)
                imitation = functional.kl_div(log_p, answers, reduction="batchmean")
                loss = loss.lerp(imitation * TEACHER_TEMPERATURE**2, recipe.teacher.share)
                # Features that know more than the labels ask are what a site's refit draws on.
                likeness = functional.cosine_similarity(
                    projections[name](features), taught - taught.mean(0)
                )
                loss = loss + recipe.teacher.feature_weight * (1 - likeness.mean())
            yield loss

    optimise(
        checkpoint.stem,
        students,
        [
            group
            for name, member in recipe.members.items()
            for group in parameter_groups(students[name], member.rate, member.weight_decay)
        ],
        steps=lessons.steps(recipe.epochs),
        losses=losses,
        validate=lambda: lessons.validate(members),
        checkpoint=checkpoint,
    )
