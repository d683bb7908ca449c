import random
from datetime import timedelta

import pytest

from kit._operator.text import duration, value_text


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [(-1, "0ms"), (0.0124, "12ms"), (0.9999, "1s"), (1.26, "1.3s"), (59.99, "1m"), (3601, "1h"), (90_061, "1d 1h")],
)
def test_a_duration_has_at_most_two_units(seconds, shown):
    assert duration(timedelta(seconds=seconds)) == shown


def test_a_cut_value_is_the_start_of_the_whole_and_says_that_it_is_cut():
    chance = random.Random(1)

    def value(depth):
        size = chance.randrange(6)
        match chance.randrange(5 if depth else 3):
            case 0:
                return size
            case 1:
                return 'é"' * size * 5
            case 2:
                return chance.randbytes(size * 7)
            case 3:
                return [value(depth - 1) for _ in range(size)]
        return {key: value(depth - 1) for key in range(size)}

    for _ in range(500):
        it, most = value(3), chance.randrange(1, 80)
        whole = value_text(it).text
        assert value_text(it, most) == (whole[:most], len(whole) > most)
