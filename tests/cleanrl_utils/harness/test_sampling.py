import jax
import numpy as np
import pytest
from scipy import stats

from cleanrl_utils.harness.sampling import uniform_and_randint

SHAPE = (500, 200)


def joint_counts(uniform, integer):
    """How often each pair of a tenth of [0, 1] and an integer below 3 was drawn."""
    return np.histogram2d(np.ravel(uniform), np.ravel(integer), bins=(10, 3), range=[(0, 1), (0, 3)])[0].ravel()


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey], ids=["typed", "raw"])
@pytest.mark.parametrize("split", [False, True], ids=["one key", "a key each"])
def test_the_draws_are_distributed_as_the_plain_independent_ones(make_key, split):
    uniform, integer = uniform_and_randint(jax.random.split(make_key(0), SHAPE) if split else make_key(0), SHAPE, 3)
    plain = jax.random.uniform(make_key(1), SHAPE), jax.random.randint(make_key(2), SHAPE, 0, 3)
    assert [(x.shape, x.dtype) for x in (uniform, integer)] == [(x.shape, x.dtype) for x in plain]
    assert joint_counts(uniform, integer).sum() == uniform.size
    assert stats.chi2_contingency([joint_counts(uniform, integer), joint_counts(*plain)]).pvalue > 0.01


def test_keys_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"draws of shape \(4,\) need one key or keys of that shape, not of \(3,\)"):
        uniform_and_randint(jax.random.split(jax.random.key(0), 3), (4,), 2)
