"""ASGI additions to the Prefect server: report pages, and retries when its database is locked.

Prefect begins most SQLite transactions as readers. If another transaction commits before a reader's first write, SQLite
rejects that write immediately, regardless of its timeout, and the server responds with 503. The Python client then
retries, but the UI does not.
"""

import asyncio
import base64
import hashlib
import hmac
from contextlib import closing

from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foldproof.exceptions.disclosure import to_shareable_error
from foldproof.system.paths import REPORTS_URL_PREFIX

_RETRY_DELAYS = [0.02 * attempt for attempt in range(1, 31)]  # seconds
# A link cannot carry the password, so the first response is this script. It refetches with the UI's stored password.
_FETCH_SCRIPT = """
const password = localStorage.getItem("prefect-password");
fetch(location.href, {headers: {Authorization: "Basic " + password}}).then(async answer => {
  if (answer.status === 401) return document.body.hidden = false;
  const text = await answer.text();
  if (!answer.ok) return Object.assign(document.body, {textContent: text, hidden: false});
  document.open();
  document.write(text);
  document.close();
});
"""
_SIGN_IN_PAGE = f"""<!doctype html><title>foldproof</title>
<body hidden><a href="/v2">Enter the password</a>, and then open this address again.<script>{_FETCH_SCRIPT}</script>"""
_SCRIPT_DIGEST = base64.b64encode(hashlib.sha256(_FETCH_SCRIPT.encode()).digest()).decode()
_HEADERS = {
    # No script in an archive's page may run here, where it could read that password.
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'sha256-{_SCRIPT_DIGEST}'; connect-src 'self'; "
        "img-src data:; style-src 'unsafe-inline'"
    ),
    "Cache-Control": "no-store",
}


def retry_when_database_locked(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that an HTTP request is retried while the response status is 503."""

    async def handle_with_retries(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        body = await Request(scope, receive).body()
        for retry_delay in _RETRY_DELAYS:
            if await _try_request(app, dict(scope), _replay_body(body, receive), send):
                return None
            await asyncio.sleep(retry_delay)
        return await app(scope, _replay_body(body, receive), send)

    return handle_with_retries


async def _try_request(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> bool:
    """Pass one request to `app`. Return False, and send nothing, if the response status is 503."""
    busy = False

    async def send_unless_busy(message: Message) -> None:
        nonlocal busy
        busy = busy or message.get("status") == 503
        if not busy:
            await send(message)

    try:
        await app(scope, receive, send_unless_busy)
    except Exception:
        if not busy:  # the server raises the database's error after it has responded
            raise
    return not busy


def _replay_body(body: bytes, receive: Receive) -> Receive:
    """Return a receive function that yields `body` first and then delegates to `receive`."""
    pending: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_replayed() -> Message:
        return pending.pop() if pending else await receive()

    return receive_replayed


def create_page_route(archives: dict[str, str], secret: str) -> Route:
    """Create the route that serves the pages of `archives` (locations by name), with `secret` as its password."""
    expected = b"Basic " + base64.b64encode(secret.encode())

    def serve_page(request: Request) -> Response:
        if not hmac.compare_digest(request.headers.get("authorization", "").encode("latin-1"), expected):
            return HTMLResponse(_SIGN_IN_PAGE, 401, _HEADERS)
        location = archives.get(request.path_params["name"])
        try:
            page = _read_page(location, request.path_params["file"]) if location else None
        except Exception as error:
            return PlainTextResponse(str(to_shareable_error(error)), 500, _HEADERS)
        return HTMLResponse(page, 200, _HEADERS) if page else PlainTextResponse("There is no such page.", 404, _HEADERS)

    return Route(f"{REPORTS_URL_PREFIX}/{{name}}/{{file:path}}", serve_page)


def _read_page(location: str, file: str) -> bytes | None:
    """Return the overview if `file` is empty, or else that report if the log lists it, checked against its digest."""
    # Imported lazily, to keep the server's startup fast.
    from foldproof.archive.reader import Archive
    from foldproof.reporting.pages import render_index_page
    from foldproof.storage.s3 import open_store

    with closing(Archive(open_store(location))) as archive:
        if not file:
            return render_index_page(archive, ".").html
        ref = f"reports/{file}"
        return (
            archive.objects.read_bytes(ref) if any(ref in entry.list_refs() for entry in archive.log.entries) else None
        )
