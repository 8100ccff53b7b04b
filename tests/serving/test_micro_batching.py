"""Micro-batching of concurrent single-row requests."""

import asyncio
from unittest.mock import patch

import pytest
from replicas import Replicas, post
from simulator import simulate_table

from foldproof.exceptions import Refusal, Unavailable
from foldproof.serving.micro_batching import MicroBatcher
from foldproof.serving.results import ScoringOptions

ROWS = simulate_table().drop("when").head(6).to_dicts()
OPTIONS = ScoringOptions(reasons=2)


@pytest.fixture
def replica(published):
    with Replicas(published) as replicas:
        yield replicas.start()


@pytest.fixture
def expected(replica):
    return [post(replica, row, reasons=2, dry_run=True) for row in ROWS]


async def score_concurrently(replica, rows):
    batcher = MicroBatcher(replica, asyncio.Lock())
    return await asyncio.gather(*(batcher.score_row(row, OPTIONS) for row in rows), return_exceptions=True)


def test_concurrent_rows_are_scored_in_one_call(replica, expected):
    with patch.object(replica, "score", wraps=replica.score) as score:
        assert asyncio.run(score_concurrently(replica, ROWS)) == expected and score.call_count == 1


def test_invalid_row_does_not_fail_its_micro_batch(replica, expected):
    *responses, error = asyncio.run(score_concurrently(replica, [*ROWS, ROWS[0] | {"amount": "much"}]))
    assert responses == expected and isinstance(error, Refusal) and "row 1" in str(error)


def test_unavailable_store_is_tried_once_for_a_micro_batch(replica):
    with patch.object(replica, "score", side_effect=Unavailable("unreachable")) as score:
        results = asyncio.run(score_concurrently(replica, ROWS))
    assert results == [score.side_effect] * len(ROWS) and score.call_count == 1
