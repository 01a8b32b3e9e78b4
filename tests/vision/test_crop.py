import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.vision.crop import cut_square
from agent.vision.finder import STRIDE, Finder

PICTURE = np.random.default_rng(0).integers(1, 256, (60, 80, 3), dtype=np.uint8)


@settings(derandomize=True, deadline=None)
@given(x=st.integers(-40, 120), y=st.integers(-40, 100), half=st.integers(1, 50))
def test_a_square_at_full_size_is_the_picture_with_black_beyond_it(x, y, half):
    padded = np.pad(PICTURE, [(100, 100), (100, 100), (0, 0)])
    expected = padded[100 + y - half : 100 + y + half, 100 + x - half : 100 + x + half]
    assert np.array_equal(cut_square(PICTURE, x, y, 2 * half, 2 * half), expected)


@settings(derandomize=True, deadline=None)
@given(x=st.floats(0, 80), y=st.floats(0, 60), side=st.floats(0.01, 1e6))
def test_any_square_comes_out_at_the_asked_size(x, y, side):
    assert cut_square(PICTURE, x, y, side, 32).shape == (32, 32, 3)


class EchoBackend:
    """Gives back each fourth pixel, so that a misplaced tile shows."""

    def run(self, networks, images):
        assert max(images.shape[1:3]) <= 512
        return [np.repeat(images[:, None, ::STRIDE, ::STRIDE, 0], 7, axis=1)]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(height=st.integers(1, 1400), width=st.integers(1, 1400))
def test_tiles_cover_a_picture_exactly(pipeline, height, width):
    picture = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
    maps = Finder(pipeline.bundle, EchoBackend())(picture).maps
    assert np.array_equal(maps[0], picture[::STRIDE, ::STRIDE, 0])
