"""The entry point of the Prefect server process, which stops when its parent exits for any reason."""

import gc
import os
import socket
import sys
import threading
import time
from contextlib import suppress

from foldproof.system.paths import get_served_archives
from foldproof.system.processes import register_parent_exit_handler


def main(descriptor: int) -> None:
    """Run the server on the inherited socket with the file `descriptor`."""
    gc.disable()  # startup creates only long-lived objects
    import uvicorn
    from prefect.server.api.server import create_app

    from foldproof.deployments.asgi import create_page_route, retry_when_database_locked

    app = create_app(final=True)
    app.router.routes.insert(0, create_page_route(get_served_archives(), os.environ["PREFECT_SERVER_API_AUTH_STRING"]))
    gc.freeze()
    gc.enable()
    server = uvicorn.Server(
        uvicorn.Config(retry_when_database_locked(app), log_level="warning", timeout_graceful_shutdown=2)
    )

    def stop_server() -> None:
        server.should_exit = True
        time.sleep(10)
        os._exit(1)

    register_parent_exit_handler(stop_server)
    threading.Thread(target=_warm_up, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])
    os._exit(0)  # everything is in the database, and a full interpreter exit takes a second


def _warm_up() -> None:
    """Send a first request, which builds the routes, while the parent process is still importing its libraries."""
    import httpx

    name, _, password = os.environ["PREFECT_SERVER_API_AUTH_STRING"].partition(":")
    with suppress(httpx.HTTPError):
        httpx.get(f"{os.environ['PREFECT_API_URL']}/hello", auth=(name, password), timeout=60, trust_env=False)


if __name__ == "__main__":
    main(int(sys.argv[1]))
