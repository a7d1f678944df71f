"""The farm's figures for Prometheus, read from the database at each scrape."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from vlmfarm_storage.database import Database
from vlmfarm_storage.records import counters, views, workers


class FarmCollector(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        queue = views.summarize_queue(self._database)
        yield _filled(GaugeMetricFamily("vlmfarm_jobs", "Jobs by status.", labels=["status"]), queue.counts)
        yield GaugeMetricFamily("vlmfarm_queue_depth", "Queued jobs.", queue.counts["queued"])
        yield GaugeMetricFamily("vlmfarm_queue_age_seconds", "The longest wait so far.", queue.oldest_queued_seconds)

        alive = workers.list_workers(self._database)
        yield GaugeMetricFamily("vlmfarm_workers", "Live workers.", len(alive))
        yield GaugeMetricFamily("vlmfarm_slots", "Jobs that they can run at once.", sum(each.slots for each in alive))

        totals = counters.read_counters(self._database)
        failures = CounterMetricFamily("vlmfarm_job_failures", "Failed jobs by cause.", labels=["code"])
        yield _filled(failures, totals[counters.JOB_FAILURES])
        outcomes = CounterMetricFamily("vlmfarm_attempts", "Attempts by how they ended.", labels=["outcome"])
        yield _filled(outcomes, totals[counters.ATTEMPTS])
        stages = SummaryMetricFamily("vlmfarm_stage_seconds", "Stage times of published bundles.", labels=["stage"])
        for stage, runs in totals[counters.STAGE_RUNS].items():
            stages.add_metric([stage], int(runs), totals[counters.STAGE_SECONDS][stage])
        yield stages


def _filled[Family: (CounterMetricFamily, GaugeMetricFamily)](family: Family, values: Mapping[Any, float]) -> Family:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
