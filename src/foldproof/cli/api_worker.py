"""The entry point of one worker process of `foldproof api --workers N`."""

import gc
import json
import os
import shutil
import socket
import sys

from foldproof.cli import output
from foldproof.exceptions.disclosure import to_shareable_error
from foldproof.serving import workers
from foldproof.serving.access import TOKEN_VARIABLE
from foldproof.serving.settings import ApiSettings
from foldproof.system.processes import configure_allocators, register_parent_exit_handler


def run_worker(listener: socket.socket, settings: ApiSettings) -> None:
    """Serve connections from `listener` until SIGTERM, or until the supervisor exits."""
    from foldproof.serving.server import ApiServer

    server = ApiServer(settings, os.environ.get(TOKEN_VARIABLE), output.print_notice, workers.has_pool_started)

    def stop_orphan() -> None:
        shutil.rmtree(os.environ[workers.DIRECTORY_VARIABLE], ignore_errors=True)
        server.stop()

    register_parent_exit_handler(stop_orphan)
    # While other workers can score, a replacement must not take connections only to answer 503.
    server.run(listener, workers.report_loaded, accept_while_loading=not workers.has_pool_started())


def main() -> None:
    """Run a worker with the socket descriptor and the settings in `sys.argv`, and exit the process."""
    gc.set_threshold(200_000, 20, 20)  # as in `foldproof.cli.main`
    configure_allocators()
    try:
        run_worker(socket.socket(fileno=int(sys.argv[1])), ApiSettings(**json.loads(sys.argv[2])))
    except BaseException as error:  # A polars panic does not derive from Exception.
        failure = to_shareable_error(error)
        workers.report_failure(failure)
        os._exit(failure.exit_code)
    os._exit(0)


if __name__ == "__main__":
    main()
