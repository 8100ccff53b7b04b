"""Child processes exit when their parent does."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from simulator import wait_until

PARENT_SCRIPT = """
import sys, time
from foldproof.system.processes import start_child_process
child = start_child_process("child", log=sys.stderr, capture_stdout=True)
print(child.stdout.readline().decode(), end="", flush=True)
time.sleep(600)
"""
CHILD_PREAMBLE = """
import os, time
from foldproof.system.processes import register_parent_exit_handler, wait_for_parent_exit
print(os.getpid(), flush=True)
"""
CHILD_BODIES = {
    "blocked": "wait_for_parent_exit()",
    "busy": "register_parent_exit_handler(lambda: os._exit(0)); time.sleep(600)",
}


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("child_state", CHILD_BODIES)
def test_child_exits_when_parent_is_killed(tmp_path, child_state):
    (tmp_path / "child.py").write_text(CHILD_PREAMBLE + CHILD_BODIES[child_state])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], env=environment, stdout=subprocess.PIPE) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
            with pytest.raises(psutil.TimeoutExpired):
                child.wait(0.2)
            assert not has_exited(child)
        finally:
            parent.kill()
    try:
        assert wait_until(lambda: has_exited(child), timeout=30, poll_interval=0.02)
    finally:
        with suppress(psutil.NoSuchProcess):
            child.kill()
