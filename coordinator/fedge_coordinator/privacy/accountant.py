"""Between noise and epsilon, by Google's dp-accounting, which takes a second to import and so is imported late.

A Gaussian release whose noise is z times its sensitivity has the *cost* 1 / z**2. Costs add up exactly, even when each
is chosen in the light of the releases before it (Dong et al., 2022; Smith and Thakurta, 2022).
"""

from functools import lru_cache

MARGIN = 1e-6  # of a budget, left unspent so that rounding never takes the total over it


@lru_cache(64)
def affordable(epsilon: float, delta: float) -> float:
    """The cost that comes to just under this budget."""
    from dp_accounting import get_sigma_gaussian

    return (1 - MARGIN) / float(get_sigma_gaussian(epsilon, delta)) ** 2


@lru_cache(64)
def epsilon_of(cost: float, delta: float) -> float:
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(cost**-0.5, delta)) if cost else 0.0
