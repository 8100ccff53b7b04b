"""The routes of the HTTP API, as a plain ASGI application: a framework's middleware would add to each row's latency."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from foldproof.archive.reader import Archive
from foldproof.exceptions import Refusal, Unavailable
from foldproof.exceptions.disclosure import to_shareable_error
from foldproof.serving import metrics
from foldproof.serving.access import TOKEN_VARIABLE, has_bearer_token, is_loopback_authority
from foldproof.serving.feature_state import HISTORY_CHECK
from foldproof.serving.micro_batching import MicroBatcher
from foldproof.serving.openapi import build_openapi_document
from foldproof.serving.replica import Replica
from foldproof.serving.requests import MAX_STREAM_LINE_BYTES, parse_json, require_json_object
from foldproof.serving.results import MAX_REASONS, ScoringOptions

MAX_REQUEST_BYTES = MAX_STREAM_LINE_BYTES
_LOADING = "The model is loading, and the online store's log is being replayed."
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_STATUS_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class _Request(NamedTuple):
    query: bytes
    headers: dict[bytes, bytes]
    receive: Receive


class _Response(NamedTuple):
    status: int
    body: bytes
    content_type: bytes = b"application/json"
    headers: Sequence[tuple[bytes, bytes]] = ()


@dataclass(frozen=True)
class _Route:
    methods: tuple[str, ...]
    handle: Callable[[_Request], Awaitable[_Response]]
    is_public: bool = False  # a load balancer has no token


class _HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class ScoringApi:
    """The ASGI application of one replica. With a `token`, every route but /ready and /health requires it."""

    def __init__(
        self,
        replica: Replica,
        archive: Archive,
        token: str | None,
        allow_unusual: bool,
        has_pool_started: Callable[[], bool],
    ) -> None:
        self.is_loaded = False  # the server sets this
        self._replica, self._archive, self._token, self._allow_unusual = replica, archive, token, allow_unusual
        self._has_pool_started, self._is_pool_started = has_pool_started, False
        self._lock = asyncio.Lock()
        self._batcher = MicroBatcher(replica, self._lock)
        self._metrics = metrics.ApiMetrics(replica, lambda: not self._get_unready_reason())
        self._routes = {
            "/score": _Route(("POST",), self._score),
            "/ready": _Route(("GET", "HEAD"), self._get_readiness, is_public=True),
            "/health": _Route(("GET", "HEAD"), self._get_health, is_public=True),
            "/metrics": _Route(("GET", "HEAD"), self._get_metrics),
            "/openapi.json": _Route(("GET", "HEAD"), self._get_openapi_document),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one HTTP request, and count it."""
        start_time, path = time.perf_counter(), scope["path"]
        try:
            response = await self._dispatch(scope, receive)
        except _HttpError as rejected:
            response = _create_error_response(rejected.status, rejected.message)
        except Unavailable as error:
            response = _create_error_response(503, str(error))
        except asyncio.CancelledError:  # uvicorn cancels a request only when the shutdown timeout has passed
            response = _create_error_response(503, "The server is shutting down. Retry the request.")
        except Exception as error:
            response = _create_error_response(500, str(to_shareable_error(error)))
        status, body = response.status, response.body
        self._metrics.record_request(
            path if path in self._routes else "other", status, time.perf_counter() - start_time
        )
        headers = [(b"content-type", response.content_type), (b"content-length", b"%d" % len(body)), *response.headers]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _dispatch(self, scope: Scope, receive: Receive) -> _Response:
        route = self._routes.get(scope["path"])
        if route is None or scope["method"] not in route.methods:
            routes = ", ".join(f"{known.methods[0]} {path}" for path, known in self._routes.items())
            response = _create_error_response(405 if route else 404, f"The routes are {routes}.")
            return response._replace(headers=[(b"allow", ", ".join(route.methods).encode())] if route else [])
        headers = dict(scope["headers"])
        if not self._token:
            if b"origin" in headers or not is_loopback_authority(headers.get(b"host", b"localhost")):
                raise _HttpError(
                    403, f"Without {TOKEN_VARIABLE}, only programs that call localhost or 127.0.0.1 are served."
                )
        elif not route.is_public and not has_bearer_token(headers.get(b"authorization", b""), self._token):
            raise _HttpError(401, "Send the token in the header `Authorization: Bearer TOKEN`.")
        return await route.handle(_Request(scope["query_string"], headers, receive))

    async def _score(self, request: _Request) -> _Response:
        options = _parse_query(request.query, self._allow_unusual)
        body = await _read_body(request)
        if not isinstance(value := parse_json(body), dict | list):
            raise _HttpError(400, 'The body must be a JSON object like {"amount": 12.5}, or a list of them.')
        self._require_loaded()
        try:
            if isinstance(value, dict):
                rows = [require_json_object(value, "It")]
                responses = [await self._batcher.score_row(value, options)]
            else:
                rows = [require_json_object(row, f"Row {number}") for number, row in enumerate(value, 1)]
                async with self._lock:
                    responses = await asyncio.to_thread(self._replica.score, rows, options)
        except Refusal as refused:
            columns = [name for finding in refused.findings for name in finding.columns]
            if not options.dry_run:
                self._metrics.record_refusal(self._replica.models, columns)
            # Stale history is a problem of the server's state, not of the request.
            status = 409 if refused.findings[0].check == HISTORY_CHECK else 422
            return _create_json_response(status, {"error": str(refused), "columns": columns})
        if not options.dry_run:
            self._metrics.record_predictions(self._replica.models, rows, responses)
        return _create_json_response(200, responses[0] if isinstance(value, dict) else responses)

    async def _get_readiness(self, _: _Request) -> _Response:
        if not self._is_serving():
            return _create_json_response(503, {"status": "loading", "reason": _LOADING})
        if reason := self._get_unready_reason():
            return _create_json_response(
                503, {"status": "unavailable", "version": self._replica.version, "reason": reason}
            )
        return _create_json_response(200, {"status": "ready", "version": self._replica.version})

    async def _get_health(self, _: _Request) -> _Response:
        """Answer 200 once the model is loaded, since restarting the process would mend no later problem."""
        if not self._is_serving():
            return _create_json_response(503, {"status": "loading", "reason": _LOADING})
        health = {"status": "behind" if self._replica.problem else "ok", "version": self._replica.version}
        if reason := self._get_unready_reason():
            health |= {"status": "unavailable", "reason": reason}
        return _create_json_response(200, health)

    async def _get_metrics(self, _: _Request) -> _Response:
        return _Response(200, self._metrics.render(), metrics.CONTENT_TYPE.encode())

    async def _get_openapi_document(self, _: _Request) -> _Response:
        self._require_loaded()
        document = await asyncio.to_thread(
            build_openapi_document, self._archive, self._replica.models, bool(self._token)
        )
        return _create_json_response(200, document)

    def _require_loaded(self) -> None:
        if not self.is_loaded:
            raise _HttpError(503, _LOADING)

    def _is_serving(self) -> bool:
        """Return whether all workers have loaded. Until then, the next connection may reach one that cannot score."""
        self._is_pool_started = self._is_pool_started or self._has_pool_started()
        return self.is_loaded and self._is_pool_started

    def _get_unready_reason(self) -> str | None:
        return self._replica.get_unready_reason() if self._is_serving() else _LOADING


def _create_json_response(status: int, content: Any) -> _Response:
    return _Response(status, json.dumps(content).encode(), headers=_STATUS_HEADERS.get(status, ()))


def _create_error_response(status: int, message: str) -> _Response:
    return _create_json_response(status, {"error": message})


@lru_cache(maxsize=16)
def _parse_query(query: bytes, allow_unusual: bool) -> ScoringOptions:
    """Return the scoring options in `query`."""
    parameters = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True))
    reasons, dry_run = parameters.get("reasons", "0"), parameters.get("dry_run", "false").lower()
    if not (reasons.isdecimal() and len(reasons) < 4 and int(reasons) <= MAX_REASONS):
        raise _HttpError(400, f"`reasons` must be an integer from 0 to {MAX_REASONS}.")
    if dry_run not in _BOOLEANS:
        raise _HttpError(400, "`dry_run` must be true or false.")
    # Other parameters are ignored, but a misspelled dry run must not store its rows.
    if any(name != "dry_run" and "dry" in name.lower() for name in parameters):
        raise _HttpError(400, "The parameter of a dry run is spelled `dry_run`.")
    return ScoringOptions(allow_unusual, int(reasons), _BOOLEANS[dry_run])


async def _read_body(request: _Request) -> bytes:
    body, declared_size = bytearray(), int(request.headers.get(b"content-length", 0))
    while max(len(body), declared_size) <= MAX_REQUEST_BYTES:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise _HttpError(400, "The client disconnected before it had sent the body.")
        body += message["body"]
        if not message["more_body"] and len(body) <= MAX_REQUEST_BYTES:
            return bytes(body)
    raise _HttpError(413, f"A request may have {MAX_REQUEST_BYTES:,} bytes. Send fewer rows at a time.")
