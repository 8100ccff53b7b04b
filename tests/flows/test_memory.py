import gc
import ssl
import weakref

from simulator import get_day

import foldproof


def test_process_releases_memory_of_previous_runs(published, server):
    def run_and_count_connections(as_of):
        manifests.append(weakref.ref(foldproof.run(published.config, as_of).manifest))
        gc.collect()
        return sum(type(instance) is ssl.SSLContext for instance in gc.get_objects())

    manifests = []
    first, _, last = (run_and_count_connections(get_day(number)) for number in (21, 22, 23))
    assert manifests[1]() is None
    assert last <= first
