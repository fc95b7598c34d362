"""A histogram for durations that are observed at every turn and tool call.

`prometheus_client.Histogram` takes two locks and searches its buckets linearly, which would dominate the cost of
recording a group. This one has no locks, so only the event loop may observe values.
"""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry
from prometheus_client.core import HistogramMetricFamily

_BUCKET_BOUNDS_S = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 3000.0)
_BUCKET_LABELS = (*map(str, _BUCKET_BOUNDS_S), "+Inf")


class HistogramSeries:
    """The non-cumulative bucket counts and the sum for one combination of label values."""

    def __init__(self) -> None:
        self.bucket_counts = [0] * len(_BUCKET_LABELS)
        self.sum_s = 0.0

    def observe(self, duration_s: float) -> None:
        self.bucket_counts[bisect_left(_BUCKET_BOUNDS_S, duration_s)] += 1
        self.sum_s += duration_s


class DurationHistogram:
    """A collector in `registry` that exports the histogram `name`, with one series per value of `label_names`."""

    def __init__(
        self, registry: CollectorRegistry, name: str, description: str, label_names: Sequence[str] = ()
    ) -> None:
        self._name = name
        self._description = description
        self._label_names = label_names
        self._series: dict[tuple[str, ...], HistogramSeries] = defaultdict(HistogramSeries)
        registry.register(self)

    def get_series(self, *label_values: str) -> HistogramSeries:
        """Return the series of `label_values`, creating it if necessary."""
        return self._series[label_values]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        """Yield the histogram. The registry calls this at each scrape."""
        family = HistogramMetricFamily(self._name, self._description, labels=self._label_names)
        for label_values, series in list(self._series.items()):
            buckets = list(zip(_BUCKET_LABELS, itertools.accumulate(series.bucket_counts), strict=True))
            family.add_metric(label_values, buckets, series.sum_s)
        yield family
