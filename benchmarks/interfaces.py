"""Time an incremental run of the demo through each interface, from the request to the final state."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prefect.client.orchestration import SyncPrefectClient
from processes import time_command

import foldproof
from foldproof.deployments.server import find_running_server


def main() -> None:
    """Print the seconds for each interface."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        home = Path(temporary_directory)
        demo, os.environ["FOLDPROOF_HOME"] = home / "demo", str(home / "foldproof")
        time_command(home, "demo", demo)
        time_command(home, "run", demo, "--as-of", "2025-03-23")
        seconds = {"CLI, starting its own server": time_command(home, "run", demo, "--as-of", "2025-03-24").seconds}
        serve = [sys.executable, "-m", "foldproof", "serve", demo, "--port", "0"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as serving:
            next(line for line in serving.stdout if line.startswith("Serving."))
            seconds["CLI, while `serve` runs"] = time_command(home, "run", demo, "--as-of", "2025-03-25").seconds
            server = find_running_server()
            with SyncPrefectClient(f"{server.url}/api", auth_string=server.secret) as client:
                deployment, started = client.read_deployment_by_name("nightly/demo"), time.perf_counter()
                run = client.create_flow_run_from_deployment(deployment.id, parameters={"as_of": "2025-03-26"})
                while not (state := client.read_flow_run(run.id).state).is_final():
                    time.sleep(0.1)
                assert state.is_completed(), state.message
                seconds["The request that the UI's Submit sends"] = time.perf_counter() - started
            for title, day in (("Python, while `serve` runs", "2025-03-27"), ("Python, a second call", "2025-03-28")):
                started = time.perf_counter()
                foldproof.run(demo, day)
                seconds[title] = time.perf_counter() - started
            serving.terminate()
    print(
        "| interface | seconds |\n|---|--:|",
        *(f"| {title} | {elapsed:.1f} |" for title, elapsed in seconds.items()),
        sep="\n",
    )


if __name__ == "__main__":
    main()
