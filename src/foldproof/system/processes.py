"""Child processes, thread pools, memory allocators and proxy settings.

A child process stops when its parent exits for any reason: its standard input is a pipe from the parent, which the
operating system closes when the parent dies.

Three allocators (glibc's, Arrow's and polars') each retain freed memory. Unless they release it, a run needs the sum of
their peaks.
"""

import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import IO, TypeVar
from urllib.request import getproxies

from foldproof.exceptions import UsageError

A = TypeVar("A")
B = TypeVar("B")
_M_ARENA_MAX = -8
_CORES_PER_ARENA = 2
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")


def start_child_process(
    module: str,
    *arguments: object,
    log: IO[bytes] | int,
    capture_stdout: bool = False,
    environment: Mapping[str, str] | None = None,
    descriptors: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Start `module` with `arguments` in a child process that writes its output to `log` and inherits `descriptors`.

    Leaving the result's `with` block stops the child and waits for it. With `capture_stdout`, its standard output is a
    readable pipe.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE if capture_stdout else log,
        stderr=log,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C reaches only the parent, which stops its children in order
    )


def wait_for_parent_exit() -> None:
    """Block until the parent process exits or closes this process's standard input."""
    os.read(sys.stdin.fileno(), 1)


def register_parent_exit_handler(stop: Callable[[], object]) -> None:
    """Call `stop` from a daemon thread when the parent process exits."""

    def wait_and_stop() -> None:
        wait_for_parent_exit()
        stop()

    threading.Thread(target=wait_and_stop, daemon=True).start()


def get_core_count() -> int:
    """Return FOLDPROOF_THREADS if it is set, and otherwise the number of cores available to this process."""
    if limit := os.environ.get("FOLDPROOF_THREADS", ""):
        if not limit.isdecimal() or not int(limit):
            raise UsageError(f"FOLDPROOF_THREADS is {limit!r}; it must be a positive integer.")
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(function: Callable[[A], B], items: Iterable[A], *, io_bound: bool = False) -> Iterator[B]:
    """Yield `function` of each of `items` in order, computed on all cores with a bounded number of pending results.

    With `io_bound`, use at least 8 threads.
    """
    thread_count = max(get_core_count(), 8) if io_bound else get_core_count()
    remaining_items = iter(items)
    with ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(function, item) for item in islice(remaining_items, 2 * thread_count)]
        while futures:
            result = futures.pop(0).result()
            futures += [pool.submit(function, item) for item in islice(remaining_items, 1)]
            yield result


def configure_allocators() -> None:
    """Configure the allocators to release freed memory, unless the user has configured them.

    Call this only in a process that foldproof owns, before it imports polars and Arrow.
    """
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("_RJEM_MALLOC_CONF", "dirty_decay_ms:100,muzzy_decay_ms:0")  # polars' allocator
    if "MALLOC_ARENA_MAX" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, max(1, (os.cpu_count() or 1) // _CORES_PER_ARENA))


def release_memory() -> None:
    """Return freed memory to the operating system. glibc otherwise retains free blocks in the middle of its heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def bypass_proxy_for_loopback() -> None:
    """Add the loopback hosts to NO_PROXY. Only the environment reaches all of Prefect's clients and subprocesses."""
    proxies = getproxies()
    exempt = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    # "*" matches every host only if it is the sole entry.
    if not proxies or exempt == ["*"]:
        return
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(dict.fromkeys([*exempt, *_LOOPBACK_HOSTS]))
    # Python disregards macOS's system proxies once any such variable is set.
    os.environ.update({f"{scheme}_proxy": address for scheme, address in proxies.items()})
