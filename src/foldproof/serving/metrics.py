"""Prometheus metrics of the HTTP API. A label holds a route, a status, a version or a model's column, never input."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from foldproof.exceptions import Unavailable
from foldproof.serving.models import ServingModels
from foldproof.serving.replica import Replica
from foldproof.serving.workers import DIRECTORY_VARIABLE
from foldproof.sources.tables import to_field_name

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LATENCY_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
# Most scores of a rare event are close to zero.
_SCORE_BUCKETS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
_COLUMN_COUNTERS = {
    "missing": "Values that were null, empty or imputed",
    "unseen": "Values with a category that the model did not learn",
    "unusual": "Values that were flagged as out of distribution",
    "refused": "Absent or unreadable values for which a request was refused",
}


class ApiMetrics:
    """The metrics of one API process. With several workers, `render` adds up the counters of all of them."""

    def __init__(self, replica: Replica, is_ready: Callable[[], bool]) -> None:
        """Create the metrics. `is_ready` returns whether /ready would answer 200."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._registry.register(_ReplicaCollector(replica, is_ready))
        registry: CollectorRegistry | None = self._registry
        if os.environ.get(DIRECTORY_VARIABLE):
            MultiProcessCollector(self._registry)  # type: ignore[no-untyped-call]
            registry = None
        requests = Counter("foldproof_requests", "HTTP requests", ["route", "status"], registry=registry)
        latency = Histogram(
            "foldproof_request_duration_seconds",
            "Time from a request's headers to its response",
            ["route"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self._scores = Histogram(
            "foldproof_score", "Scores of the served rows", buckets=_SCORE_BUCKETS, registry=registry
        )
        self._alerts = Counter("foldproof_alerts", "Served rows that reached the threshold", registry=registry)
        self._flagged_rows = Counter(
            "foldproof_flagged_rows", "Served rows with `gaps`, `unseen` or `unusual`", registry=registry
        )
        self._by_column = {
            flag: Counter(f"foldproof_{flag}_values", text, ["column"], registry=registry)
            for flag, text in _COLUMN_COUNTERS.items()
        }
        # Looking up a label set costs more than counting.
        self._get_request_counter, self._get_latency = cache(requests.labels), cache(latency.labels)
        self._get_request_counter("/score", 200)
        self._models: ServingModels | None = None
        self._column_names: dict[str, str] = {}  # by field

    def record_request(self, route: str, status: int, seconds: float) -> None:
        """Count a request to `route` that was answered with `status` after `seconds`."""
        self._get_request_counter(route, status).inc()
        self._get_latency(route).observe(seconds)

    def record_predictions(
        self, models: ServingModels, rows: Sequence[Mapping[str, Any]], responses: Sequence[Mapping[str, Any]]
    ) -> None:
        """Count the scores, alerts and flags of the `responses` to `rows`."""
        for row, response in zip(rows, responses, strict=True):
            self._scores.observe(response["score"])
            if response["alert"]:
                self._alerts.inc()
            missing = [name for name, value in row.items() if value is None or value == ""]
            if "gaps" in response or "unseen" in response or "unusual" in response:
                self._flagged_rows.inc()
                missing += response.get("gaps", ())
                self._count_columns("unseen", models, response.get("unseen", ()))
                self._count_columns("unusual", models, response.get("unusual", ()))
            if missing:
                self._count_columns("missing", models, missing)

    def record_refusal(self, models: ServingModels, columns: Iterable[str]) -> None:
        """Count the `columns` for which a request was refused."""
        self._count_columns("refused", models, columns)

    def render(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def _count_columns(self, flag: str, models: ServingModels, names: Iterable[str]) -> None:
        """Count each of `names` once. Only the model's own columns become labels, since a caller may send any key."""
        if models is not self._models:
            self._models, self._column_names = models, {to_field_name(name): name for name in models.main.columns}
        for field in self._column_names.keys() & map(to_field_name, names):
            self._by_column[flag].labels(self._column_names[field]).inc()


class _ReplicaCollector(Collector):
    """A collector of the replica's state at the time of a scrape."""

    def __init__(self, replica: Replica, is_ready: Callable[[], bool]) -> None:
        self._replica, self._is_ready = replica, is_ready

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges. Those of the model are absent until it is loaded."""
        replica = self._replica
        yield GaugeMetricFamily("foldproof_ready", "Whether rows can be scored", self._is_ready())
        yield GaugeMetricFamily("foldproof_reload_failed", "Whether the last reload failed", bool(replica.problem))
        info = GaugeMetricFamily("foldproof_model_info", "The served versions", labels=["role", "version"])
        with suppress(Unavailable):
            for role, predictor in zip(("main", "shadow"), replica.models.predictors, strict=False):
                info.add_metric([role, predictor.version], 1)
        yield info
        if ingested_at := replica.ingested_at:
            age = (datetime.now(UTC) - ingested_at).total_seconds()
            yield GaugeMetricFamily("foldproof_ingestion_age_seconds", "Time since the last ingestion", age)
