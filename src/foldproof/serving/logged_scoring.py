"""Scoring of a request through the online store: its rows are appended first, and its predictions before it returns."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from foldproof.config import Config
from foldproof.exceptions import create_refusal
from foldproof.features.spec import DAY
from foldproof.serving.blocking import BlockingPolicy
from foldproof.serving.log_follower import LogFollower
from foldproof.serving.models import ServingModels
from foldproof.serving.requests import ParsedRequest, RequestHandler, Row
from foldproof.serving.results import ScoringOptions
from foldproof.sources.tables import to_field_name
from foldproof.storage.online_store import NewEntry

_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class PostedRow(NamedTuple):
    """A valid row as the online store holds it."""

    key: str
    has_id: bool
    day: int
    values: Row  # by field name


class LoggedScorer:
    """A scorer that logs rows and predictions in the store of `follower`. It is not thread-safe."""

    def __init__(
        self,
        follower: LogFollower,
        handler: RequestHandler,
        config: Config | None,
        as_of: int,
        policy: BlockingPolicy | None,
    ) -> None:
        self._policy = policy
        self._follower, self._handler, self._as_of = follower, handler, as_of
        self._fields = _list_stored_fields(follower.models, config)
        id_column = follower.models.main.manifest.data_settings.id
        # The champion may be older than the setting `id`, which blocking requires.
        self._id_column = config.data.id if config and policy else id_column
        self._id_field = to_field_name(self._id_column) if self._id_column else None
        self._fields.update(filter(None, [self._id_field]))

    def prepare_request(self, rows: Sequence[Row], independent: bool) -> tuple[ParsedRequest, list[PostedRow]]:
        """Parse `rows` for scoring and for the store, or raise a `Refusal`."""
        request = self._handler.parse_request(rows)
        events = [parsed.events for parsed in request.rows.values() if parsed.events]
        days = (events[0].times // DAY).tolist() if events else [self._as_of + 1] * len(rows)
        posted, duplicate_counts = [], Counter[str]()
        for row, day in zip(rows, days, strict=True):
            values = {
                field: value
                for name, value in row.items()
                if (field := to_field_name(name)) in self._fields and not isinstance(value, list | dict)
            }
            row_id = values.get(self._id_field or "")
            identity = "" if row_id is None else str(row_id).strip()
            if not (has_id := bool(identity)):
                if self._policy:
                    message = (
                        f"With block = true each row needs its id, but a row has no value for {self._id_column!r}."
                    )
                    raise create_refusal("id", message, self._id_column or "")
                content = _encode_json(sorted(values.items()))
                duplicate_counts[content] += not independent
                identity = f"{content} {max(1, duplicate_counts[content])}"
            key = hashlib.blake2b(identity.encode(errors="backslashreplace"), digest_size=12).hexdigest()
            posted.append(PostedRow(key, has_id, day, values))
        store_keys = [row.key for row in posted]
        for predictor, parsed in request.rows.items():
            if parsed.events:
                request.rows[predictor] = parsed._replace(events=parsed.events._replace(store_keys=store_keys))
        return request, posted

    def score(
        self, request: ParsedRequest, posted: Sequence[PostedRow], options: ScoringOptions, max_entries: int
    ) -> list[Row]:
        """Log and score a request. A retry gets the response that the store holds, and is not logged again."""
        follower, main = self._follower, request.models.main
        stored = [self._find_response(row) for row in posted]
        new_rows = _select_new_rows(posted, stored)
        # In the usual case, scoring adds exactly the rows that the log would, so they are not parsed twice.
        is_added = len(new_rows) == len(posted) and all(
            history.state.retains_day(row.day) for history in request.models.histories for row in posted
        )
        if new_rows:
            if main.history and (events := request.rows[main].events) and not options.allow_unusual:
                main.history.state.require_fresh(events)
            payloads = {index: _encode_json({"day": row.day, "row": row.values}) for index, row in new_rows.items()}
            entries = [NewEntry("event", posted[index].key, payload) for index, payload in payloads.items()]
            follower.append(entries, max_entries, add_rows=not is_added)

        try:
            responses, features = self.score_without_logging(
                request, replace(options, allow_unusual=True), is_added, posted
            )
        except BaseException:
            follower.invalidate()
            raise
        if new_rows:
            served_at = time.time_ns() // 1_000_000
            predictions = []
            for index, payload in payloads.items():
                details = {"served_at": served_at, "response": responses[index], "features": features[index]}
                merged = f"{payload[:-1]},{_encode_json(details)[1:]}"  # so that the row is encoded once
                predictions.append(NewEntry("prediction", posted[index].key, merged))
            follower.append(predictions)
        for index, row in enumerate(posted):
            # The first logged response counts, also where another replica served the same row at the same time.
            if stored[index] is None and follower.count_predictions(row.key) > (index in new_rows):
                stored[index] = self._find_response(row)
        # A response from before blocking began has no action, and its row was allowed.
        default = self._policy.decide_action(is_alert=False, row_key=None) if self._policy else {}
        return [
            default | _merge_reasons(first, response) if first else response
            for first, response in zip(stored, responses, strict=True)
        ]

    def score_without_logging(
        self, request: ParsedRequest, options: ScoringOptions, keep_rows: bool = False, posted: Sequence[PostedRow] = ()
    ) -> tuple[list[Row], list[str]]:
        """Return the responses and the encoded features of `request`. Unless `keep_rows`, the history is unchanged.

        Only rows that are `posted`, and so will be logged, can be in the control group.
        """
        with ExitStack() as stack:
            for history in request.models.histories:
                stack.enter_context(history.state.open_transaction(is_temporary=not keep_rows))
            responses, scored = self._handler.score_request(request, options)
        if self._policy:
            for response, row in zip_longest(responses, posted):
                response |= self._policy.decide_action(response["alert"], row and row.key)
        if note := self.note:
            for response in responses:
                response["notes"] = [*response.get("notes", ()), note]
        return responses, request.models.main.encode_features(scored)

    @property
    def note(self) -> str | None:
        """The note that responses carry while the history may lack rows that the store lost."""
        lost_day = self._follower.lost_day
        # Rows of the day after may have been refused before an ingestion ended the outage.
        if lost_day is None or self._as_of > lost_day or not self._follower.models.histories:
            return None
        return "The online store lost entries, so the history may lack rows that came after the last ingestion."

    def _find_response(self, row: PostedRow) -> Row | None:
        """Return the first response to `row` since its id was last posted with other values, if there is one."""
        response = None
        if row.has_id and self._follower.count_predictions(row.key):
            for prediction in reversed(self._follower.read_predictions(row.key)):
                if not _has_same_values(prediction["row"], row.values):
                    break
                response = prediction["response"]
        return response


def _list_stored_fields(models: ServingModels, config: Config | None) -> set[str]:
    """Return the fields that `models` read, and those that a later version of the same `config` may need."""
    names = {*models.identifier_columns, *(column.name for column in (config.inputs if config else ()))}
    for predictor in models.predictors:
        manifest, history = predictor.manifest, predictor.manifest.history_settings
        names.update(predictor.columns, filter(None, [manifest.data_settings.available_time]))
        names.update((*history.key_columns, *history.of) if history else ())
    return set(map(to_field_name, names))


def _select_new_rows(posted: Sequence[PostedRow], stored: Sequence[Row | None]) -> dict[int, PostedRow]:
    """Return by index the `posted` rows that have no `stored` response, and are no retry of a previous one of them."""
    new_rows: dict[int, PostedRow] = {}
    latest: dict[str, Row] = {}
    for index, row in enumerate(posted):
        if stored[index] is None and not (row.has_id and latest.get(row.key) == row.values):
            new_rows[index], latest[row.key] = row, row.values
    return new_rows


def _has_same_values(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Compare the fields that both rows have. The stored fields change with the champion."""
    return all(second.get(field, value) == value for field, value in first.items())


def _merge_reasons(first: Row, current: Row) -> Row:
    """Return the `first` response to a row, with the reasons that its retry asks for if the version is the same."""
    if first["version"] != current["version"] or len(first.get("reasons", ())) == len(current.get("reasons", ())):
        return first
    response = {name: value for name, value in first.items() if name != "reasons"}
    return response | ({"reasons": current["reasons"]} if "reasons" in current else {})
