"""Compares `DurationHistogram` with the histogram of prometheus_client."""

from prometheus_client import CollectorRegistry, Histogram

from rollout_service.monitoring.histogram import DurationHistogram

BUCKET_BOUNDS_S = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


def collect_samples(registry):
    (family,) = registry.collect()
    return [sample for sample in family.samples if not sample.name.endswith("_created")]


def test_samples_equal_those_of_prometheus_client():
    actual_registry = CollectorRegistry()
    expected_registry = CollectorRegistry()
    actual = DurationHistogram(actual_registry, "seconds", "Durations.", ["env"])
    expected = Histogram("seconds", "Durations.", ["env"], registry=expected_registry, buckets=BUCKET_BOUNDS_S)
    for index, duration_s in enumerate([0, *BUCKET_BOUNDS_S, 0.010001, 2, 5000]):
        actual.get_series(f"env{index % 2}").observe(duration_s)
        expected.labels(f"env{index % 2}").observe(duration_s)
    assert collect_samples(actual_registry) == collect_samples(expected_registry)
