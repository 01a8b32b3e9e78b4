"""Small fields for the finder: real ones, and collages of real cells, at known scales."""

import itertools
import math
from collections.abc import Sequence

import cv2
import numpy as np

from agent.errors import UserError
from agent.vision.crop import resize
from agent.vision.finder import UM_PER_PX
from training.fields import Field
from training.finder import clutter
from training.sources import SOURCE_UM_PER_PX, WHITE, Sources

SIDE = 96
MOST_CELLS = 48
DETECTING_SCALES = (UM_PER_PX / 1.35, UM_PER_PX * 1.35)
MEASURING_SCALES = (0.15, 5.0)
# The share of each kind of scene, and its coarsest scale: a small frame would shrink to a speck.
KINDS = {
    "nothing": (0.14, 1.2),
    "field": (0.22, 1.4),
    "cell": (0.18, 1.2),
    "packed": (0.06, 2.4),
    "collage": (0.4, MEASURING_SCALES[1]),
}


def _any_of(rng: np.random.Generator, fields: Sequence[Field]) -> Field:
    return fields[int(rng.integers(len(fields)))]


def fade_cytoplasm(layers: np.ndarray) -> np.ndarray:
    """Some stains show little of a cell but its nucleus, whose lobes must still be one cell."""
    density = -np.log((layers[..., :3] + np.float32(4)) / (WHITE + 4))
    cell = layers[..., 3:] / np.float32(255)
    darkness = density[..., 1:2] / max((density[..., 1:2] * cell).max(), 1e-3)
    kept = 1 - cell * (1 - np.clip((darkness - 0.35) / 0.3, 0.25, 1))
    pixels = np.clip((WHITE + 4) * np.exp(-density * kept) - 4, 0, 255)
    return np.dstack([pixels.astype(np.uint8), layers[..., 3]])


class Scene:
    def __init__(self, rng: np.random.Generator, um_per_px: float) -> None:
        self.rng = rng
        self.um_per_px = um_per_px
        self.pixels: np.ndarray = np.full((SIDE, SIDE, 3), WHITE, np.uint8)
        self.stained = np.zeros((SIDE, SIDE), np.uint8)  # white cells and platelets
        self.owner = np.zeros((SIDE, SIDE), np.uint8)  # which nucleated cell, from 1
        self.visible = np.ones((SIDE, SIDE), np.float32)
        self.areas: list[int] = []

    def fit(self, layers: np.ndarray, um_per_px: float) -> np.ndarray:
        """Bring to the scene's scale, and turn or mirror at random."""
        zoom = um_per_px / self.um_per_px
        layers = resize(layers, *(max(2, round(n * zoom)) for n in layers.shape[1::-1]))
        return np.rot90(layers[:: self.rng.choice([1, -1])], int(self.rng.integers(4)))

    def lay_red_cells(self, field: Field) -> None:
        span = math.ceil(SIDE * self.um_per_px / field.um_per_px)
        top, left = (self.rng.integers(max(n - span, 0) + 1) for n in field.pixels.shape[:2])
        pixels = field.without_cells()[top : top + span, left : left + span]
        pixels = self.fit(pixels, field.um_per_px)[:SIDE, :SIDE]
        missing = [(0, SIDE - n) for n in pixels.shape[:2]]
        pixels = np.pad(pixels, [*missing, (0, 0)], mode="symmetric")
        if self.rng.random() < 0.2:  # at a film's thin end, cells and small clumps lie alone
            count, clumps = cv2.connectedComponents(
                (pixels[..., 1] < 0.88 * WHITE).astype(np.uint8)
            )
            kept = (self.rng.random(count) < 0.3)[clumps.astype(int)] & (clumps > 0)
            pixels[cv2.dilate(kept.astype(np.uint8), None) == 0] = WHITE  # type: ignore[call-overload]
        if self.rng.random() < 0.3:  # and at its thick end they are dark
            pixels = (WHITE * (pixels / WHITE).clip(max=1) ** self.rng.uniform(1.3, 3)).astype(
                np.uint8
            )
        self.pixels = cv2.multiply(self.pixels, pixels, scale=1 / WHITE)

    def paste(self, layers: np.ndarray, centre: np.ndarray, *, counted: bool, whole: bool) -> None:
        """A fitted source: the cell alone or, if `whole`, in a disc of its own surroundings."""
        side = len(layers)
        left, top = np.round(centre - side / 2).astype(int)
        here = np.s_[max(top, 0) : max(top + side, 0), max(left, 0) : max(left + side, 0)]
        height, width = self.owner[here].shape
        there = np.s_[max(-top, 0) : max(-top, 0) + height, max(-left, 0) : max(-left, 0) + width]
        cell = layers[..., 3] > 127
        free = self.owner[here] == 0
        if (cell[there] & ~free).sum() > 0.3 * cell.sum():
            return
        cover = layers[..., 3] / np.float32(255)
        if whole:
            axis = np.linspace(-1, 1, side, dtype=np.float32)
            cover = np.maximum(cover, np.clip((1 - np.hypot(axis, axis[:, None])) * 8, 0, 1))
        cover = cover[there] * free
        self.pixels[here] = self.pixels[here] + cover[..., None] * (
            layers[there][..., :3] - self.pixels[here].astype(np.float32)
        )
        self.stained[here] = np.maximum(self.stained[here] * (1 - cover), layers[there][..., 3])
        if counted:
            self.areas.append(cell.sum())
            self.owner[here][cell[there] & free] = len(self.areas)

    def show(self, field: Field) -> None:
        """A real frame, black beyond its edges as at run time."""
        owner = np.zeros(field.pixels.shape[:2], np.uint8)
        for x0, y0, x1, y1 in field.boxes:
            # Public boxes are drawn loosely.
            ellipse = ((x0 + x1) / 2, (y0 + y1) / 2), (0.88 * (x1 - x0), 0.88 * (y1 - y0)), 0
            cv2.ellipse(owner, ellipse, (255,), cv2.FILLED)
        layers = self.fit(np.dstack([field.pixels, owner]), field.um_per_px)
        count, owners = cv2.connectedComponents((layers[..., 3] > 127).astype(np.uint8))
        self.areas = np.bincount(owners.ravel())[1:count].tolist()
        top, left = (self.rng.integers(max(n - SIDE, 0) + 1) for n in owners.shape)
        there = np.s_[top : top + SIDE, left : left + SIDE]
        here = np.s_[: len(owners[there]), : owners[there].shape[1]]
        self.pixels[here], self.stained[here] = layers[there][..., :3], layers[there][..., 3]
        self.owner[here] = owners[there]
        self.visible[:] = 0
        self.visible[here] = 1

    def frame(self) -> None:
        """End the picture early, or look at it through an eyepiece."""
        rng = self.rng
        if rng.random() < 0.12:
            radius = rng.uniform(0.4, 3) * SIDE
            angle = rng.uniform(0, 2 * math.pi)
            distance = radius - rng.uniform(0, 0.5) * SIDE
            axis = np.arange(SIDE) - SIDE / 2
            inward = radius - np.hypot(
                axis - distance * math.cos(angle), axis[:, None] - distance * math.sin(angle)
            )
            self.visible *= np.clip(inward / rng.uniform(1, 10), rng.uniform(0, 0.15), 1)
        if rng.random() < 0.35:
            self.visible[rng.integers(SIDE // 2, SIDE) :] = 0
            self.visible[:, rng.integers(SIDE // 2, SIDE) :] = 0

    def cells(self) -> np.ndarray:
        """Rows of x, y, diameter and the share in view; zeros fill the rest."""
        cells = np.zeros((MOST_CELLS, 4), np.float32)
        seen = self.owner * (self.visible > 0.3)
        for index, area in enumerate(self.areas[:MOST_CELLS]):
            cell = (seen == index + 1).astype(np.uint8)
            left, top, width, height = cv2.boundingRect(cell)
            diameter = 2 * math.sqrt(area / math.pi)
            share = cv2.countNonZero(cell) / max(area, 1)
            cells[index] = left + width / 2, top + height / 2, diameter, share
        return cells


class Scenes:
    """A data set in which item `index` is drawn from the seed `index`."""

    def __init__(self, sources: Sources, fields: Sequence[Field]) -> None:
        self._pixels, self._labels = sources.pixels, sources.labels
        usable = sources.alone & (sources.splits == "train")
        self._platelets = np.flatnonzero(usable & (sources.labels == "platelet"))
        self._cells = np.flatnonzero(usable & (sources.labels != "platelet"))
        if not (len(self._cells) and len(self._platelets)):
            raise UserError(
                "the finder needs `train` images of single white cells and of platelets"
            )
        # A crowded capture has cells that nothing marks, but its scale is known.
        self._captures = np.flatnonzero(
            (sources.splits == "train") & (sources.labels != "artefact")
        )
        self._fields = fields
        self._boxed = [field for field in fields if len(field.boxes)] or fields

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(index)
        detecting = rng.random() < 0.75
        low, high = DETECTING_SCALES if detecting else MEASURING_SCALES
        kind = rng.choice(list(KINDS), p=[share for share, _ in KINDS.values()])
        high = min(high, KINDS[kind][1])
        scene = Scene(rng, math.exp(rng.uniform(math.log(low), math.log(high))))
        if kind == "nothing":
            scene.pixels = clutter.no_smear(rng, SIDE)
        elif kind == "field":
            self._real_field(scene)
        elif kind == "cell":
            self._single_cell(scene, self._cells if detecting else self._captures)
        elif kind == "packed":
            self._packed(scene, detecting)
        else:
            self._collage(scene)
        if kind != "nothing" and rng.random() < 0.15:
            clutter.add_dirt(rng, scene.pixels, scene.um_per_px)
        if rng.random() < 0.08:
            clutter.write(rng, scene.pixels, lines=1)
        if rng.random() < 0.05:
            scene.pixels = (scene.pixels * rng.uniform(0.5, 1)).astype(np.uint8)
            clutter.add_pointer(rng, scene.pixels)
        if kind != "cell":
            scene.frame()
        # A box is no outline: restained by it, a real frame would give its cells away.
        restained = kind != "field" or rng.random() < 0.3
        return {
            "layers": np.dstack([scene.pixels, scene.stained, scene.visible * 255]).astype(
                np.uint8
            ),
            "cells": scene.cells(),
            "facts": np.array(
                [scene.um_per_px, detecting, kind != "nothing", restained], np.float32
            ),
        }

    def _draw(self, scene: Scene, rows: np.ndarray, zoom: float = 1) -> np.ndarray:
        return scene.fit(self._pixels[rows[scene.rng.integers(len(rows))]], SOURCE_UM_PER_PX * zoom)

    def _real_field(self, scene: Scene) -> None:
        """Mostly where it has a cell, or something that looks like one."""
        rng = scene.rng
        field = _any_of(rng, self._boxed if rng.random() < 0.8 else self._fields)
        cells = field.boxes.reshape(-1, 2, 2).mean(1)
        places = cells if rng.random() < 0.4 else field.false_hits[:, :2]
        if len(places) and rng.random() < 0.85:
            field = field.around(rng.choice(places), 1.8 * SIDE * scene.um_per_px)
        scene.show(field)

    def _packed(self, scene: Scene, counted: bool) -> None:
        """A sheet of white cells, as in leukaemia. They must not be measured as red cells."""
        rng = scene.rng
        if rng.random() < 0.5:
            scene.lay_red_cells(_any_of(rng, self._fields))
        alike = self._cells[self._labels[self._cells] == self._labels[rng.choice(self._cells)]]
        size = rng.uniform(0.75, 1.3)  # one patient's blasts are alike, and unlike another's
        cells = [self._draw(scene, alike, size * rng.uniform(0.93, 1.07)) for _ in range(6)]
        diameter = np.mean([2 * math.sqrt(c[..., 3].sum() / 255 / math.pi) for c in cells])
        step = max(diameter * rng.uniform(0.75, 1.4), SIDE / (6.5 if counted else 16))
        rows = np.arange(rng.uniform(0, step), SIDE, step)
        for centre in itertools.product(rows, rows):
            layers = np.rot90(cells[rng.integers(len(cells))], int(rng.integers(4)))
            scene.paste(layers, rng.normal(centre, 0.08 * step), counted=counted, whole=False)

    def _single_cell(self, scene: Scene, rows: np.ndarray) -> None:
        """A capture cropped around one cell, sometimes so tightly that no red cell is whole."""
        layers = self._draw(scene, rows)
        trim = max(
            int(len(layers) * scene.rng.uniform(-0.2, 0.22)), -(-(len(layers) - SIDE) // 2), 0
        )
        side = len(layers) - 2 * trim
        layers = layers[trim : trim + side, trim : trim + side]
        scene.pixels[:side, :side] = layers[..., :3]
        scene.paste(layers, np.full(2, side / 2), counted=True, whole=False)
        scene.visible[side:] = scene.visible[:, side:] = 0

    def _collage(self, scene: Scene) -> None:
        rng = scene.rng
        for _ in range(rng.choice([0, 1, 2], p=[0.07, 0.58, 0.35])):
            scene.lay_red_cells(_any_of(rng, self._fields))
        if rng.random() < 0.35:
            for _ in range(min(int(20 * scene.um_per_px**2) + 1, 14)):
                # The surroundings of platelets are the analysers' own red cells.
                layers = self._draw(scene, self._platelets)
                scene.paste(layers, rng.uniform(0, SIDE, 2), counted=False, whole=True)
        if rng.random() < 0.3:
            clump, spread = rng.uniform(0, SIDE, 2), rng.choice([2.5, 4, 25]) / scene.um_per_px
            for _ in range(rng.integers(1, 10)):
                layers = self._draw(scene, self._platelets, rng.uniform(0.35, 0.75))
                scene.paste(layers, rng.normal(clump, spread), counted=False, whole=False)

        crowded, faded = rng.random(2) < (0.5, 0.25)
        centre, last_radius = rng.uniform(0, SIDE, 2), 0.0
        for _ in range(rng.integers(3, 14) if crowded else rng.integers(4)):
            # Sizes vary apart from the red cells, so that the scale is read from those.
            layers = self._draw(scene, self._cells, rng.uniform(0.75, 1.12))
            if faded:
                layers = fade_cytoplasm(layers)
            radius = math.sqrt(layers[..., 3].sum() / 255 / math.pi)
            touching = last_radius > 0 and rng.random() < (0.8 if crowded else 0.2)
            if touching:
                angle = rng.uniform(0, 2 * math.pi)
                step = (last_radius + radius) * rng.uniform(0.58, 0.95)
                centre = centre + step * np.array([math.cos(angle), math.sin(angle)])
            else:
                centre = rng.uniform(-4, SIDE + 4, 2)
            scene.paste(layers, centre, counted=True, whole=not touching and rng.random() < 0.4)
            last_radius = radius
