"""Python's and NumPy's global generators, which many environments draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_globals(*numbers: int) -> None:
    words = np.random.SeedSequence(numbers).generate_state(4)
    random.seed(words.tobytes())
    np.random.seed(words)


@contextmanager
def seeded_globals(*numbers: int) -> Iterator[None]:
    """Seeded within, and afterwards as they were. So an evaluation changes nothing in training."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    seed_globals(*numbers)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
