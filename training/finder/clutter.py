"""Things in front of a microscope camera that are not blood."""

import string

import cv2
import numpy as np


def random_colour(rng: np.random.Generator) -> list[int]:
    grey = rng.choice([10, 245, int(rng.integers(256))])
    return np.clip(grey + rng.normal(0, rng.choice([3, 60]), 3), 0, 255).astype(int).tolist()


def cloud(rng: np.random.Generator, side: int, channels: int) -> np.ndarray:
    """Noise with detail at every size, and unit spread."""
    slope = rng.uniform(-0.3, 1.3)
    total = sum(
        cv2.resize(rng.normal(size=(cells, cells, channels)), (side, side)) / cells**slope
        for cells in (2, 4, 8, 16, 32, side)
    )
    return np.reshape(total / np.std(total), (side, side, channels))


def write(rng: np.random.Generator, picture: np.ndarray, lines: int) -> None:
    """Lines of text, drawn large and shrunk, as a camera would see them."""
    side, size = len(picture), rng.uniform(0.45, 1.27) ** 2
    ink = np.zeros((3 * side, 3 * side), np.uint8)
    left, top = rng.integers(-10, side), rng.integers(3 * side if lines == 1 else 40)
    font, thickness = int(rng.integers(5)), int(rng.integers(1, 4))
    for line in range(lines):
        letters = rng.choice(list(string.ascii_letters + string.digits + " " * 12), 50)
        text = "".join(letters[: 6 if lines == 1 else 50])
        origin = int(left), int(top + line * size * 36)
        cv2.putText(ink, text, origin, font, size, (255,), thickness)
    if lines == 1:  # a scale bar under its caption
        bar_end = int(left + rng.integers(30, 200)), int(top + rng.integers(6, 20))
        cv2.rectangle(ink, (int(left), int(top) + 5), bar_end, (255,), cv2.FILLED)
    cover = cv2.resize(ink, (side, side), interpolation=cv2.INTER_AREA)[..., None] / 255
    picture[:] = picture + cover * (np.array(random_colour(rng)) - picture)


def add_dirt(rng: np.random.Generator, picture: np.ndarray, um_per_px: float) -> None:
    """Dust, a fibre or a bubble: grey or brown, and often out of focus."""
    side = len(picture)
    cover: np.ndarray = np.zeros((side, side), np.float32)
    centre, radius = rng.uniform(0, side, 2), rng.uniform(1, 7) / um_per_px
    corners = (centre + rng.normal(0, radius / 1.5, (7, 2))).astype(np.int32)
    match rng.integers(4):
        case 0:
            cv2.circle(cover, centre.astype(int).tolist(), int(2 * radius), (1,), 2)
        case 1:
            cv2.polylines(
                cover, [corners[:3] * 2 - side // 2], False, (1,), int(rng.integers(1, 4))
            )
        case _:
            cv2.fillPoly(cover, [corners], (1,))
    cover = cv2.GaussianBlur(cover, (0, 0), rng.uniform(0.5, 3))
    brown = 1 + rng.uniform(0, 0.25) * np.array([-1, 0, 1])
    picture[:] = picture * np.exp(-cover[..., None] * brown * rng.uniform(0.4, 3))


def add_pointer(rng: np.random.Generator, picture: np.ndarray) -> None:
    """The bright arrow of a teaching microscope, or a mark that the camera software draws."""
    tail = rng.uniform(0, len(picture), 2)
    start, end = (point.astype(int).tolist() for point in (tail, rng.normal(tail, 14)))
    colour = (255 * rng.permutation([1, int(rng.integers(2)), 0])).tolist()
    cv2.arrowedLine(
        picture, start, end, colour, int(rng.integers(1, 6)), cv2.LINE_AA, tipLength=0.4
    )


def everyday_scene(rng: np.random.Generator, side: int) -> np.ndarray:
    """Shaded discs, leaves and flowers of every size, one over another, in a few colours.

    This is the dead-leaves model, which has a photograph's statistics (Lee et al. 2001).
    """
    large = 2 * side
    hsv = rng.uniform((0, 20, 20), (180, 255, 255), (rng.integers(2, 6), 3))
    if rng.random() < 0.6:  # a nucleus's colours, among greens
        hsv[:2, 0] = rng.uniform((120, 25), (170, 70))
    palette = cv2.cvtColor(hsv.astype(np.uint8)[None], cv2.COLOR_HSV2RGB)[0]
    picture = np.full((large, large, 3), palette[-1])
    smallest, petalled = rng.uniform(2, 16), rng.random() < 0.6
    for _ in range(rng.integers(8, 160)):
        centre, radius = rng.uniform(0, large, 2), smallest * rng.uniform(0.02, 1) ** -0.5
        index = rng.integers(len(palette))
        petals = rng.integers(4, 12) if petalled and index == 0 else 1
        for angle in rng.uniform(0, 360) + np.arange(petals) * 360 / petals:
            outwards = np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
            axes = radius * 2, radius * rng.uniform(0.4, 2 if petals == 1 else 1)
            colour = palette[index] * rng.uniform(0.55, 1.25) + rng.normal(0, 8, 3)
            ellipse = (centre + radius * outwards).tolist(), axes, float(angle)
            cv2.ellipse(picture, ellipse, colour.clip(0, 255).tolist(), cv2.FILLED)
    picture = cv2.resize(picture, (side, side), interpolation=cv2.INTER_AREA)
    picture = cv2.GaussianBlur(picture, (0, 0), rng.uniform(0.2, 1.3) ** 2)
    shading = np.exp(cloud(rng, side, 1) * rng.uniform(0.05, 0.4))
    return np.clip(picture * shading, 0, 255).astype(np.uint8)


def no_smear(rng: np.random.Generator, side: int) -> np.ndarray:
    """A blank slide, a lens cap, noise, a document, or the shapes of an everyday scene."""
    if rng.random() < 0.5:
        return everyday_scene(rng, side)
    spread = rng.choice([0, 2, 10, 50]) * rng.random()
    texture = cloud(rng, side, rng.choice([1, 3])) * spread
    picture = np.clip(texture + np.array(random_colour(rng)), 0, 255).astype(np.uint8)
    match rng.integers(6):
        case 0 | 5:
            write(rng, picture, lines=40)
        case 1:
            for _ in range(rng.integers(1, 40)):
                corners = rng.uniform(0, side, 2) + rng.normal(0, rng.uniform(3, 40), (4, 2))
                if rng.random() < 0.5:
                    corners = corners[[0, 0, 1, 1]] * [1, 0] + corners[[0, 1, 1, 0]] * [0, 1]
                cv2.fillPoly(picture, [corners.astype(np.int32)], random_colour(rng), cv2.LINE_AA)
        case 2:
            for _ in range(rng.integers(4)):
                add_dirt(rng, picture, 0.6)
    noise = rng.normal(0, rng.choice([1, 4, 40]) * rng.random(), picture.shape)
    return np.clip(picture + noise, 0, 255).astype(np.uint8)
