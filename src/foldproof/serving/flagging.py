"""Flags on posted rows: on values that are broken by themselves, and on those that share a problem of recent rows."""

import numpy as np

from foldproof.data.encoding import RawMatrix
from foldproof.data.statistics import MIN_BATCH_ROWS
from foldproof.serving.distribution import FlagMatrix, OutOfDistributionDetector

# A problem takes over half of the window to appear, so checking it after each row would only add latency.
_CHECK_INTERVAL_ROWS = 10


class RecentRows:
    """A sliding window of scored rows, in which rows that arrive a few at a time are checked as a batch."""

    def __init__(self) -> None:
        self._detector: OutOfDistributionDetector | None = None
        self._parts: list[tuple[RawMatrix, FlagMatrix]] = []
        self._rows_until_check = _CHECK_INTERVAL_ROWS

    def list_unusual_columns(
        self, detector: OutOfDistributionDetector, matrix: RawMatrix, flags: FlagMatrix, *, dry_run: bool = False
    ) -> list[list[str]]:
        """List the unusual input columns of each row of `matrix`, and add the rows to the window unless `dry_run`."""
        if detector is not self._detector:
            self._switch_detector(detector)
        row_count, is_unusual = len(matrix), detector.find_broken_values(flags)
        if row_count < self._rows_until_check and not dry_run:
            self._rows_until_check -= row_count
            self._parts.append((matrix, flags))
            return detector.list_masked_columns(is_unusual)
        window = slice(-max(row_count, MIN_BATCH_ROWS), None)
        matrix, flags = (np.concatenate(arrays)[window] for arrays in zip(*self._parts, (matrix, flags), strict=True))
        has_problem = detector.find_batch_problems(matrix, flags)
        if not dry_run:
            self._parts = [(matrix[-MIN_BATCH_ROWS:], flags[-MIN_BATCH_ROWS:])]
            self._rows_until_check = 1 if has_problem.any() else _CHECK_INTERVAL_ROWS
        return detector.list_masked_columns(is_unusual | has_problem[-row_count:])

    def _switch_detector(self, detector: OutOfDistributionDetector) -> None:
        """Flag the window's rows again for a new model, or discard them if it reads other columns."""
        is_compatible = self._detector and self._detector.fields == detector.fields
        self._parts = [(matrix, detector.flag_values(matrix)) for matrix, _ in self._parts if is_compatible]
        self._detector = detector
