from random import Random

import pytest
from prometheus_client import Counter, Histogram

from tokenway.core.metrics import Tally


def values_of(metric):
    (family,) = metric.collect()
    return [sample.value for sample in family.samples if not sample.name.endswith("_created")]


@pytest.mark.parametrize(("kind", "method"), [(Histogram, "observe"), (Counter, "inc")])
def test_a_tally_counts_what_the_metric_itself_would(kind, method):
    random = Random(1)
    direct, behind = (kind("name", "", registry=None) for _ in range(2))
    tally = Tally(behind)
    for count in (0, 1, 5, 300):
        for _ in range(count):
            value = random.choice([random.expovariate(1), *Histogram.DEFAULT_BUCKETS[:-1], 0, 99])
            getattr(direct, method)(value), getattr(tally, method)(value)
        tally.flush()
        assert values_of(behind) == pytest.approx(values_of(direct))
