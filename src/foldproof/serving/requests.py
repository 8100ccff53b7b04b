"""Scoring of JSON rows, for the JSONL stream and the HTTP API."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from foldproof.exceptions import Refusal, create_refusal
from foldproof.serving.distribution import ValueFlag
from foldproof.serving.feature_state import HISTORY_CHECK
from foldproof.serving.flagging import RecentRows
from foldproof.serving.models import ServingModels
from foldproof.serving.parsing import INPUT_NAME, InvalidValueError
from foldproof.serving.predictor import ParsedRows, Predictor
from foldproof.serving.results import ScoredBatch, ScoringOptions
from foldproof.sources import limits

Row = dict[str, Any]
_MAX_ID_DEPTH = 20
MAX_STREAM_LINE_BYTES = 4 * 2**20


def parse_json(text: bytes) -> Any:
    """Parse `text`, or return None if it is invalid. NaN and infinity are kept as strings, as in a CSV file."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return None


def require_json_object(value: object, input_name: str) -> Row:
    """Return `value` if it is a JSON object within the size limits, or raise a `Refusal` that names `input_name`."""
    if not isinstance(value, dict):
        raise create_refusal("file", f'{input_name} is not a JSON object like {{"amount": 12.5}}.')
    limits.require_shape(input_name, 1, len(value))
    return value


class ParsedRequest(NamedTuple):
    """Valid rows, parsed for each of the `models`."""

    models: ServingModels
    identifiers: list[Row]
    rows: dict[Predictor, ParsedRows]


class RequestHandler:
    """A scorer of JSON rows, which keeps a sliding window of recent rows to detect out-of-distribution columns."""

    def __init__(self, get_models: Callable[[], ServingModels]) -> None:
        self._get_models = get_models
        self._recent_rows = RecentRows()

    def get_identifiers(self, row: Row) -> Row:
        """Return the identifier columns of `row`, which its response repeats."""
        return {name: _get_echo_value(row, name) for name in self._get_models().identifier_columns if name in row}

    def score_row(self, row: Row, options: ScoringOptions) -> Row:
        """Return the response to `row`."""
        return self.score_request(self.parse_request([row]), options)[0][0]

    def parse_request(self, rows: Sequence[Row]) -> ParsedRequest:
        """Parse `rows`, of which there is at least one. If one is refused, all are."""
        models, identifiers = self._get_models(), [self.get_identifiers(row) for row in rows]
        headers = list(dict.fromkeys(chain.from_iterable(rows)))
        for number, row in enumerate(rows, 1):
            if len(row) < len(headers):
                models.main.find_columns(list(row), f"Row {number}")
        limits.require_shape(INPUT_NAME, len(rows), len(headers))
        if len(rows) * len(headers) > limits.get_max_dense_size(sum(map(len, rows))):
            raise limits.create_limit_error(INPUT_NAME, "has too many keys that few rows have", "Leave them out.")
        values = [list(map(row.get, headers)) for row in rows]
        parsed = {predictor: predictor.parse_rows(headers, values) for predictor in models.predictors}
        return ParsedRequest(models, identifiers, parsed)

    def score_request(self, request: ParsedRequest, options: ScoringOptions) -> tuple[list[Row], ScoredBatch]:
        """Return the response to each row of `request`, and the scores that they hold.

        The rows may have any order, and are part of each other's history.
        """
        models = request.models
        scored = models.score(
            lambda predictor, options: predictor.score_parsed(request.rows[predictor], options), options
        )
        unusual_columns = self._recent_rows.list_unusual_columns(
            models.main.detector, scored.raw_matrix, scored.flags, dry_run=options.dry_run
        )
        responses = [
            identifiers | _build_response(scored, index, models.main, unusual_columns[index])
            for index, identifiers in enumerate(request.identifiers)
        ]
        return responses, scored


def _build_response(scored: ScoredBatch, row: int, predictor: Predictor, unusual_columns: list[str]) -> Row:
    def list_flagged(columns: Iterable[str], flag: ValueFlag) -> list[str]:
        return [name for name in columns if scored.flags[row, predictor.features.index(name)] & flag]

    diagnostics = {
        "unseen": list_flagged(scored.unseen, ValueFlag.UNSEEN),
        "gaps": list_flagged(scored.missing, ValueFlag.MISSING),
        "unusual": unusual_columns,
    }
    diagnostics["notes"] = [finding.message for finding in scored.findings if finding.check == HISTORY_CHECK]
    return scored.to_response(row) | {key: items for key, items in diagnostics.items() if items}


def _get_echo_value(row: dict[str, Any], name: str) -> Any:
    """Return `row[name]` for the response, refusing a value that is nested too deeply to serialize again."""
    level = [row[name]]
    for _ in range(_MAX_ID_DEPTH):
        level = [inner for value in level for inner in _list_children(value)]
        if not level:
            return row[name]
    raise create_refusal("limits", f"column {name!r}: it is nested more than {_MAX_ID_DEPTH} deep.", name)


def _list_children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


@dataclass(frozen=True)
class StreamResponse:
    """The response to one line of a JSONL stream."""

    content: dict[str, Any]
    problem: str | None = None  # why the line has no score


def score_stream(
    get_models: Callable[[], ServingModels], stream: BinaryIO, options: ScoringOptions
) -> Iterator[StreamResponse]:
    """Yield a response for each JSON line of `stream`.

    An invalid line gets an error response, so that the stream continues and responses stay aligned with lines.
    """
    handler = RequestHandler(get_models)
    for number, line in enumerate(_read_lines(stream), 1):
        if not line.strip() and len(line) <= MAX_STREAM_LINE_BYTES:
            continue
        identifiers: dict[str, Any] = {}
        try:
            row = _parse_line(line)
            identifiers = handler.get_identifiers(row)
            response = StreamResponse(handler.score_row(row, options))
        except Refusal as error:
            message = error.message_without_row if isinstance(error, InvalidValueError) else str(error)
            problem = f"Line {number}: {message}"
            empty_result = {"score": None, "alert": None, "version": get_models().main.version}
            response = StreamResponse(identifiers | empty_result | {"error": problem}, problem)
        yield response


def _read_lines(stream: BinaryIO) -> Iterator[bytes]:
    """Yield the lines of `stream`, truncating each to one byte over `MAX_STREAM_LINE_BYTES`."""
    while line := stream.readline(MAX_STREAM_LINE_BYTES + 1):
        yield line
        while line and not line.endswith(b"\n"):
            line = stream.readline(MAX_STREAM_LINE_BYTES)


def _parse_line(line: bytes) -> dict[str, Any]:
    if len(line) > MAX_STREAM_LINE_BYTES:
        raise limits.create_limit_error(
            "It", f"is longer than the limit of {MAX_STREAM_LINE_BYTES:,} bytes", "Send one row a line."
        )
    return require_json_object(parse_json(line), "This")
