"""95% confidence intervals for shares, which hold in small samples and near 0 and 1 too."""

from math import sqrt
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def of_share(count: int, total: int) -> tuple[float, float]:
    """Wilson's score interval."""
    middle = count + _Z**2 / 2
    margin = _Z * sqrt(count * (total - count) / total + _Z**2 / 4)
    return max(0, middle - margin) / (total + _Z**2), min(1, (middle + margin) / (total + _Z**2))


def of_paired_difference(gained: int, lost: int, total: int) -> tuple[float, float]:
    """Bonett and Price's interval, for two shares of the same cases."""
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    margin = _Z * sqrt((up + down - (up - down) ** 2) / (total + 2))
    return max(-1, up - down - margin), min(1, up - down + margin)
