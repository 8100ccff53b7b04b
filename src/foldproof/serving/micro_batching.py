"""Scoring of concurrent single-row requests in one call."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from foldproof.exceptions import Refusal
from foldproof.serving.replica import Replica
from foldproof.serving.requests import Row
from foldproof.serving.results import ScoringOptions

_MAX_GATHERED_ROWS = 64
_MAX_DELAY_SECONDS = 0.002
_RECENT_BATCH_COUNT = 8


@dataclass(eq=False)
class _PendingRequest:
    row: Row
    is_dequeued: bool = False
    result: Row | Exception | None = None


class MicroBatcher:
    """A batcher of concurrent single-row requests.

    Most of a call's cost is fixed. So right after a batch, the next waits until it is as large as a recent one, for at
    most half of that batch's duration. An idle server, or one with a single client, never waits.

    `lock` is held while another thread uses `replica`, so that the event loop does not block on it.
    """

    def __init__(self, replica: Replica, lock: asyncio.Lock) -> None:
        self._replica, self._lock = replica, lock
        self._pending: dict[ScoringOptions, list[_PendingRequest]] = {}
        self._recent_sizes = deque([1], _RECENT_BATCH_COUNT)
        self._deadline = 0.0

    async def score_row(self, row: Row, options: ScoringOptions) -> Row:
        """Return the response to `row`, scoring it with the other pending rows that have the same `options`."""
        (group := self._pending.setdefault(options, [])).append(request := _PendingRequest(row))
        group_size = 0
        while not request.is_dequeued and self._may_grow(len(group), group_size):
            # A request that has arrived needs one iteration of the event loop to be read, and one to get here.
            group_size = len(group)
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        async with self._lock:
            if not request.is_dequeued:
                start_time = time.perf_counter()
                self._score_batch(self._pending.pop(options), options)
                end_time = time.perf_counter()
                self._deadline = end_time + min((end_time - start_time) / 2, _MAX_DELAY_SECONDS)
                self._recent_sizes.append(len(group))
            if isinstance(request.result, Exception):
                raise request.result
            return request.result or self._replica.score([row], options, independent=True)[0]

    def _may_grow(self, size: int, previous_size: int) -> bool:
        """Return whether more rows are likely to join a batch that has `size` rows, and just had `previous_size`."""
        is_below_recent = size < max(self._recent_sizes) and time.perf_counter() < self._deadline
        return size < _MAX_GATHERED_ROWS and (size > previous_size or is_below_recent)

    def _score_batch(self, group: list[_PendingRequest], options: ScoringOptions) -> None:
        """Score `group` in one call.

        On a refusal no result is set, so that each row is then scored alone and only the invalid one fails.
        """
        results: list[Row | Exception | None] = [None] * len(group)
        try:
            results = [*self._replica.score([request.row for request in group], options, independent=True)]
        except Refusal as refusal:
            if len(group) == 1:
                results = [refusal]
        except Exception as error:
            results = [error] * len(group)
        for request, result in zip(group, results, strict=True):
            request.is_dequeued, request.result = True, result
