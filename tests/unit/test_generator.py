"""The seeded generator: published vectors, bias and correlation."""

import numpy as np
import pytest

import bwgmma
from bwgmma.model.threefry import random_words, threefry2x32
from tests.support.oracles import same_bits

COUNT = 1 << 16
SIGMAS = 5  # Each test looks at some 10,000 figures at most, so chance stays below 1 in 100.


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [  # From Random123's known-answer file, for 13 rounds.
        ((0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0xFD36D048, 0x2D17272C)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
    ],
)
def test_published_vectors(counter, key, words):
    assert tuple(np.concatenate(threefry2x32(key, *np.uint32(counter)[:, None]))) == words


def signs(words):
    return 2.0 * np.unpackbits(words.view(np.uint8)).reshape(-1, 32) - 1


def assert_independent(first, second):
    """No bit of one word predicts any bit of the other."""
    assert np.abs(signs(first).T @ signs(second)).max() < SIGMAS * len(first) ** 0.5


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1])
def test_every_bit_is_fair(seed):
    assert np.abs(signs(random_words(seed, 0, COUNT)).sum(axis=0)).max() < SIGMAS * COUNT**0.5


@pytest.mark.parametrize("distance", [1, 2, 3, 4, 16, 1024, 2**32, 2**33])
def test_neighbouring_indices_are_independent(distance):
    assert_independent(random_words(0, 0, COUNT), random_words(0, distance, COUNT))


@pytest.mark.parametrize(("seed", "offset"), [(1, 0), (2, 0), (2**31, 0), (1, 1), (1, 2)])
def test_neighbouring_seeds_are_independent(seed, offset):
    assert_independent(random_words(0, 2, COUNT), random_words(seed, 2 - offset, COUNT))


def test_one_element_is_independent_from_seed_to_seed():
    words = np.concatenate([random_words(seed, 5, 1) for seed in range(4096)])
    assert_independent(words[:-1], words[1:])


@pytest.mark.parametrize(("x", "step"), [(1.03, 2**-3), (-300.0, 32), (0.0007, 2**-9)])
def test_seeded_rounding_keeps_the_mean(x, step):
    rounded = bwgmma.convert(np.full(COUNT, x, np.float32), rounding="stochastic", seed=3)
    assert abs(rounded.astype(np.float64).mean() - x) < SIGMAS * step / 2 / COUNT**0.5


def test_bits_depend_on_the_c_order_index_alone(rng):
    x = rng.normal(size=(300, 301)).astype(np.float32)
    whole = bwgmma.convert(x, rounding="stochastic", seed=9)
    same_bits(bwgmma.convert(np.asfortranarray(x), rounding="stochastic", seed=9), whole)
    same_bits(bwgmma.convert(x[7:], rounding="stochastic", seed=9, offset=7 * 301), whole[7:])
