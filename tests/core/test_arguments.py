import random

from tilewright.core.arguments import FastDivmod


def test_a_reciprocal_divides_exactly_as_the_kernels_use_it():
    rng, largest = random.Random(0), (1 << 31) - 1
    for value in (
        *range(1, 70),
        *(rng.randint(1, largest >> rng.randrange(30)) for _ in range(500)),
        largest,
    ):
        _, multiplier, shift = FastDivmod.of(value)
        assert multiplier < 1 << 32
        last_multiple = largest // value * value
        for dividend in (0, value - 1, value, last_multiple - 1, last_multiple, largest):
            total = (dividend * multiplier >> 32) + dividend
            assert total < 1 << 32 and total >> shift == dividend // value
