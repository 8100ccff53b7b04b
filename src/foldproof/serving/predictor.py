"""Scoring of new rows with a published version. Input rows are never resampled."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import polars as pl
from numpy.typing import NDArray

from foldproof.archive.online import encode_features
from foldproof.archive.reader import Archive, explain_corruption, open_archive, read_usable_manifest
from foldproof.data.arrays import Floats, Matrix
from foldproof.data.encoding import Encoder, Feature, RawMatrix
from foldproof.data.normalization import MAX_CATEGORY_BYTES, PANDAS_NA_VALUES
from foldproof.data.statistics import MIN_BATCH_ROWS
from foldproof.exceptions import Finding, Refusal, suggest_name
from foldproof.features.inputs import get_source_columns
from foldproof.modeling.scoring import Scorer, apply_thresholds, build_score_columns, count_test_alerts
from foldproof.schemas.partitions import HISTORY_PREFIX
from foldproof.serving.distribution import FlagMatrix, OutOfDistributionDetector, ValueFlag, count_flagged
from foldproof.serving.events import EventBatch
from foldproof.serving.features import OnlineFeatures
from foldproof.serving.parsing import (
    INPUT_NAME,
    InputTable,
    create_invalid_value_error,
    is_plain_number,
    require_scalar,
)
from foldproof.serving.results import ScoredBatch, ScoringOptions
from foldproof.sources import casting
from foldproof.sources.queries import convert_pandas_series
from foldproof.sources.tables import FILE_ROW, Table, to_field_name
from foldproof.sources.time_zones import convert_to_utc

Frame = TypeVar("Frame", pl.DataFrame, pd.DataFrame)

_MAX_FAST_PATH_ROWS = 32
_VALUE_CACHE_SIZE = 10_000
_HEADER_CACHE_SIZE = 16
_BATCH_VALUES = 200_000
_OVERRIDE_HINT = "If that is expected, score it with --allow-unusual (in Python, allow_unusual=True)."


class ParsedRows(NamedTuple):
    """Valid input rows: a raw matrix whose history columns are not set yet, and any history inputs."""

    raw_matrix: RawMatrix
    events: EventBatch | None


class Predictor:
    """A version's model with its own columns, vocabulary, calibration and threshold."""

    def __init__(self, archive: Archive, version: str | None = None) -> None:
        self.manifest = manifest = read_usable_manifest(archive, version or archive.get_trusted_champion())
        self.version = manifest.version
        with explain_corruption(self.version):
            self._scorer = Scorer.load_deployed(manifest, archive.objects)
            self._test_alert_count = count_test_alerts(manifest, archive.objects)
        self._encoder, self._infinity = self._scorer.encoder, manifest.data_settings.infinity
        # The raw matrix and its flags have a column for each feature, and then one for each history input.
        self._raw_encoder = Encoder(features=[*self._encoder.features, *self._encoder.history_inputs])
        self.features = [feature.name for feature in self._encoder.features]
        self._input_features = [
            feature for feature in self._encoder.features if not feature.field.startswith(HISTORY_PREFIX)
        ]
        # Precomputed for `score_rows`, whose latency matters.
        self._input_columns = [
            (index, feature.name, feature.kind == "number") for index, feature in enumerate(self._input_features)
        ]
        self.history = OnlineFeatures(archive, manifest, self._raw_encoder) if self.needs_history else None
        source_columns = get_source_columns(self.history.state.spec) if self.history else None
        self.detector = OutOfDistributionDetector(self._raw_encoder, source_columns)
        self.columns = [feature.name for feature in self._input_features]  # the required input columns
        if self.history:
            self.columns += self.history.list_extra_inputs(self.columns)
        self.unseen: Counter[str] = Counter()  # running count of unseen categories, by column
        self.gaps: Counter[str] = Counter()  # running count of imputed missing values, by column
        self._warned: set[tuple[str, tuple[str, ...]]] = set()
        self._column_indices: dict[tuple[Any, ...], dict[str, int]] = {}
        self._value_cache: list[dict[tuple[type, str], float]] = [{} for _ in self.features]
        self._pandas_ambiguous_features = list(filter(_is_ambiguous_in_pandas, self._encoder.features))

    @property
    def needs_history(self) -> bool:
        """Whether the model has history features."""
        return len(self._input_features) < len(self.features)

    def encode_features(self, scored: ScoredBatch) -> list[str]:
        """Encode the feature values of each row of `scored` for the online store."""
        return encode_features(scored.raw_matrix[:, : len(self.features)], is_exact=bool(self._encoder.knots))

    def inherit_state(self, previous: "Predictor") -> None:
        """Copy the posted rows from the online feature state of `previous`."""
        if self.history and previous.history:
            self.history.state.inherit_state(previous.history.state)

    def predict(self, frame: Frame, *, allow_unusual: bool = False, reasons: int = 0) -> Frame:
        """Score `frame`, and return `score`, `alert`, `version` and `reasons` reason columns for each row, in order.

        The result has the same frame type as `frame`. A batch of 100 rows or more in which a feature is out of
        distribution is refused, unless `allow_unusual`.
        """
        if not isinstance(frame, pl.DataFrame | pd.DataFrame):
            raise TypeError(f"predict takes a pandas or polars DataFrame, not {type(frame).__name__}.")
        options = ScoringOptions(allow_unusual, reasons)
        # With knots the last digits of a float32 column count, and only a table parses them as a file would.
        use_fast_path = len(frame) <= _MAX_FAST_PATH_ROWS and not self._encoder.knots
        if isinstance(frame, pl.DataFrame):
            if use_fast_path:
                scored = self.score_rows(frame.columns, convert_to_utc(frame).rows(), options)
            else:
                scored = self.score_table(Table.from_frame("the frame", frame.columns, frame), options)
            self._log_warnings(scored)
            return scored.to_polars()
        headers = frame.columns.tolist()
        if use_fast_path:
            scored = self.score_rows(headers, frame.to_numpy(object, na_value=None).tolist(), options)
        else:
            column_indices = self.find_columns(headers)
            columns = pl.DataFrame(
                {str(index): convert_pandas_series(frame.iloc[:, index]) for index in column_indices.values()}
            )
            scored = self.score_table(Table.from_frame("the frame", list(column_indices), columns), options)
        self._log_warnings(scored, *self._check_pandas_na_values(scored.flags))
        return scored.to_pandas(frame.index)

    def score_table(self, table: Table, options: ScoringOptions) -> ScoredBatch:
        """Score the rows of `table`. An out-of-distribution batch is refused, unless `options` allow it."""
        self.find_columns(list(table.headers.values()), table.name)
        if self.history is None:
            return self._score_raw_matrix(table.name, self._read_table(table), [], options)
        with self.history.state.open_transaction():
            raw_matrix = self._read_table(table)
            raw_matrix[:, len(self._input_features) :], warnings = self.history.compute_features(
                self.history.parse_table(table), options.allow_unusual
            )
            return self._score_raw_matrix(table.name, raw_matrix, warnings, options)

    def _score_raw_matrix(
        self, input_name: str, raw_matrix: RawMatrix, warnings: list[Finding], options: ScoringOptions
    ) -> ScoredBatch:
        matrix = np.empty((len(raw_matrix), len(self.features)), np.float32)
        flags = np.empty(raw_matrix.shape, np.uint8)
        chunk_size = max(1_000, _BATCH_VALUES // len(self.features))
        for chunk in (slice(first, first + chunk_size) for first in range(0, len(raw_matrix), chunk_size)):
            matrix[chunk], flags[chunk] = self._encode_and_flag(raw_matrix[chunk])
        findings = self.detector.check_batch(raw_matrix, flags)
        errors = findings
        if findings and self.history and self.history.state.archived.has_recent_gap:
            # A quarantined day can empty a short window for every row, which is a warning and no fault of the input.
            errors = self.detector.check_batch(raw_matrix, flags, skip_derived=True)
        # Format 1 does not record its training days, so such rows may be normal for it.
        if errors and not options.allow_unusual and self._encoder.features[0].reference:
            reason = f"No training day of {self.version} was like that. {_OVERRIDE_HINT}"
            raise Refusal(
                *(replace(finding, message=f"In {input_name}, {finding.message} {reason}") for finding in errors[:10])
            )
        return self._score(raw_matrix, matrix, flags, [*findings, *warnings], options)

    def score_rows(self, headers: Sequence[Any], rows: Sequence[Sequence[Any]], options: ScoringOptions) -> ScoredBatch:
        """Score a few `rows` of Python values, ordered like `headers`, without the batch distribution check."""
        return self.score_parsed(self.parse_rows(headers, rows), options)

    def parse_rows(self, headers: Sequence[Any], rows: Sequence[Sequence[Any]]) -> ParsedRows:
        """Parse a few `rows` of Python values, ordered like `headers`, or raise a `Refusal`.

        Plain numbers are used as they are. Any other value is parsed once, by the code that parses a table, and cached.
        """
        raw_matrix = np.empty((len(rows), len(self._raw_encoder.features)), np.float64)
        column_indices = self.find_columns(headers)
        column_count = len(self._input_features)
        values = [
            value if is_numeric and is_plain_number(value) else self._encode_value(column, value, row_index)
            for column, name, is_numeric in self._input_columns
            for row_index, row in enumerate(rows)
            for value in [row[column_indices[name]]]
        ]
        raw_matrix[:, :column_count].T.flat[:] = values
        if not (self.history and rows):
            return ParsedRows(raw_matrix, None)
        columns = {name: [row[index] for row in rows] for name, index in column_indices.items()}
        return ParsedRows(raw_matrix, self.history.parse_columns(columns))

    def score_parsed(self, rows: ParsedRows, options: ScoringOptions) -> ScoredBatch:
        """Score the result of `parse_rows`, and add the rows to the history."""
        raw_matrix = rows.raw_matrix
        warnings: list[Finding] = []
        if self.history and rows.events:
            raw_matrix[:, len(self._input_features) :], warnings = self.history.compute_features(
                rows.events, options.allow_unusual
            )
        matrix, flags = self._encode_and_flag(raw_matrix)
        return self._score(raw_matrix, matrix, flags, warnings, options)

    def list_warnings(self, scored: ScoredBatch) -> list[Finding]:
        """List the findings of `scored`, and a warning for each column with unseen categories or imputed values."""
        features = dict(zip(self.features, self._encoder.features, strict=True)) if scored.unseen else {}
        warnings = list(scored.findings)
        for name, count in scored.unseen.items():
            replacement = "missing" if features[name].unseen_fill is None else "the most frequent category"
            message = f"{name!r} had {count:,} values with an unseen category; they are treated as {replacement}."
            warnings.append(Finding("unseen", (name,), message))
        for name, count in scored.missing.items():
            message = f"{name!r} had {count:,} missing values, and none in training; they are imputed."
            warnings.append(Finding("gaps", (name,), message))
        return warnings

    def _encode_and_flag(self, raw_matrix: RawMatrix) -> tuple[Matrix, FlagMatrix]:
        """Return the model's input matrix for `raw_matrix`, and the flags of its values."""
        flags = self.detector.flag_values(raw_matrix)
        return self._encoder.transform_raw(raw_matrix[:, : len(self.features)].copy()), flags

    def _encode_value(self, column: int, value: Any, row_index: int) -> float:
        """Return the raw encoding of `value` for the feature at index `column`, using the value cache."""
        name = self.features[column]
        require_scalar(value, name, row_index)
        cache, key = self._value_cache[column], (type(value), repr(value))
        if key in cache:
            return cache[key]
        location = f"row {row_index + 1}"
        try:
            table = InputTable.from_frame(INPUT_NAME, [name], pl.DataFrame({"value": [value]}), lambda _: location)
        except (pl.exceptions.PolarsError, OverflowError, TypeError, ValueError):
            raise create_invalid_value_error("columns", location, name, "unreadable value.") from None
        encoded = float(self._read_table(table)[0, column])
        if len(cache) >= _VALUE_CACHE_SIZE:
            cache.clear()
        if len(key[1]) <= MAX_CATEGORY_BYTES:
            cache[key] = encoded
        return encoded

    def find_columns(self, headers: Sequence[Any], input_name: str = INPUT_NAME) -> dict[str, int]:
        """Return the index in `headers` of each required column, and of each optional history column that is present.

        Raises a `Refusal` that names `input_name` if a required column is missing or repeated.
        """
        if (column_indices := self._column_indices.get(tuple(headers))) is None:
            names = list(map(str, headers))
            fields = list(map(to_field_name, names))
            field_counts = Counter(fields)

            def describe_problem(column: str) -> str:
                if field_counts[to_field_name(column)]:
                    return f"{input_name} has the column {column!r} more than once."
                hint = f" {suggest_name(column, names)}" if column == invalid_columns[0] else ""
                return f"{input_name} has no column {column!r}, which {self.version} needs.{hint}"

            if invalid_columns := [column for column in self.columns if field_counts[to_field_name(column)] != 1]:
                raise Refusal(
                    *(Finding("columns", (column,), describe_problem(column)) for column in invalid_columns[:10])
                )
            if len(self._column_indices) >= _HEADER_CACHE_SIZE:
                self._column_indices.clear()
            requested = [*self.columns, *(self.history.optional_columns if self.history else [])]
            positions = {field: index for index, field in enumerate(fields)}
            column_indices = {
                column: positions[to_field_name(column)]
                for column in requested
                if field_counts[to_field_name(column)] == 1
            }
            self._column_indices[tuple(headers)] = column_indices
        return column_indices

    def _read_table(self, table: Table) -> RawMatrix:
        kinds = {feature.field: feature.kind for feature in self._input_features}
        # `FILE_ROW` preserves the row count if all features are history features.
        return self._raw_encoder.to_raw_matrix(
            table.frame.select(FILE_ROW).hstack(casting.cast_columns(table, kinds, self._infinity).get_columns())
        )

    def _score(
        self, raw_matrix: RawMatrix, matrix: Matrix, flags: FlagMatrix, findings: list[Finding], options: ScoringOptions
    ) -> ScoredBatch:
        unseen, missing = {}, {}
        column_flags = np.bitwise_or.reduce(flags, axis=0) & (ValueFlag.MISSING | ValueFlag.UNSEEN).value
        for column in np.flatnonzero(column_flags[: len(self.features)]).tolist():
            feature = self._encoder.features[column]
            if count := count_flagged(flags[:, column], ValueFlag.UNSEEN):
                unseen[feature.name] = count
            if (
                column < len(self._input_features)
                and feature.missing_fill is not None
                and (count := count_flagged(flags[:, column], ValueFlag.MISSING))
            ):
                missing[feature.name] = count
        self.unseen.update(unseen)
        self.gaps.update(missing)
        scores = self._scorer.predict_proba(matrix)
        columns, reasons = (
            self._build_output_columns(scores),
            self._scorer.explain_scores(matrix, scores, options.reasons),
        )
        findings = [*findings, *self._check_alert_rate(columns["alert"])]
        return ScoredBatch(columns, {"version": self.version}, reasons, raw_matrix, flags, unseen, missing, findings)

    def _build_output_columns(self, scores: Floats) -> dict[str, NDArray[Any]]:
        classes, alerts = self.manifest.classes, apply_thresholds(scores, self._scorer.calibrations)
        columns: dict[str, NDArray[Any]] = {**build_score_columns(scores, classes)}
        if classes.is_multiclass:
            columns |= {f"alert_{name}": column for name, column in zip(classes.names[1:], alerts.T, strict=True)}
        return {"score": columns.pop("score"), "alert": np.asarray(alerts.any(axis=1)), **columns}

    def _check_alert_rate(self, alerts: NDArray[np.bool_]) -> list[Finding]:
        """Return a warning if the alert rate is far from that of the test.

        This never refuses a batch, since a real attack and its end have the same effect.
        """
        evaluated = self.manifest.evaluated
        if len(alerts) < MIN_BATCH_ROWS or not evaluated.scores:
            return []
        test_rate = self._test_alert_count / evaluated.total_weight
        lower_count, higher_count = sorted([int(alerts.sum()), test_rate * len(alerts)])
        if higher_count <= 3 * lower_count + 10:
            return []
        message = f"{alerts.mean():.1%} of the rows alert, and {test_rate:.1%} did in the test of {self.version}."
        return [Finding("alert_rate", (), message)]

    def _check_pandas_na_values(self, flags: FlagMatrix) -> list[Finding]:
        advice = 'Read files with keep_default_na=False, na_values=[""].'
        return [
            Finding(
                "pandas", (name,), f"pandas reads a category of {name!r} as missing, which changes scores. {advice}"
            )
            for name in (feature.name for feature in self._pandas_ambiguous_features)
            if count_flagged(flags[:, self.features.index(name)], ValueFlag.MISSING)
        ]

    def _log_warnings(self, scored: ScoredBatch, *extra_warnings: Finding) -> None:
        """Log the warnings of `scored`.

        A warning about single values is logged once per column, so that a stream does not flood the log.
        """
        for warning in (*self.list_warnings(scored), *extra_warnings):
            if (warning in scored.findings and len(scored.raw_matrix) > _MAX_FAST_PATH_ROWS) or (
                warning.check,
                warning.columns,
            ) not in self._warned:
                logging.getLogger("foldproof").warning("%s", warning.message)
            self._warned.add((warning.check, warning.columns))


def _is_ambiguous_in_pandas(feature: Feature) -> bool:
    """Return whether `pandas.read_csv` reads two values as missing that are distinct in the training data."""
    return len(PANDAS_NA_VALUES.intersection(feature.vocabulary)) + (feature.missing_fill is None) > 1


def load_predictor(target: str | Path, version: str | None = None) -> Predictor:
    """Load `version`, or the champion, from the config or archive at `target`."""
    with ExitStack() as stack:
        predictor = Predictor(stack.enter_context(closing(open_archive(target))), version)
        if predictor.needs_history:
            stack.pop_all()  # keep the archive open: rows of older days load more partitions
        return predictor
