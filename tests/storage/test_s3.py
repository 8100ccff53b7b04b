"""The source and the archive in a real object store."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, count, repeat
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from services import ACCESS_KEY, SECRET_KEY, get_listening_addresses
from simulator import DAY, get_day, simulate_table

from foldproof.archive.signing import get_key_path
from foldproof.archive.writer import ArchiveWriter
from foldproof.config import load_config
from foldproof.exceptions import Refusal, UsageError
from foldproof.schemas.events import KeyAddedEvent
from foldproof.sources.files import find_files
from foldproof.storage.s3 import S3Store, open_config_store

pytestmark = pytest.mark.slow


@pytest.fixture
def remote(project, store):
    return project.write(simulate_table(), daily=True).move_to_bucket(store).set(schedule={"store_retries": 0})


@contextmanager
def run_proxy(store, monkeypatch, map_status=lambda _, status: status, intercept=lambda _: None):
    """Run an HTTP proxy to `store`. `map_status(request, status)` selects the status of each response.

    `intercept(request)` may delay a request, or return the status and code of an error to send instead of forwarding
    it.
    """

    class ProxyHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle_request(self):
            self.close_connection = True
            # If the store is down, the client gets no response either.
            with (
                suppress(OSError, HTTPException),
                closing(HTTPConnection(urlsplit(store.endpoint).netloc)) as connection,
            ):
                self.forward_request(connection)

        def forward_request(self, connection):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if error := intercept(self):
                return self.send_reply(error[0], {}, f"<Error><Code>{error[1]}</Code></Error>".encode())
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            content, headers, status = response.read(), dict(response.getheaders()), map_status(self, response.status)
            if status != response.status:
                content, headers = b"", {}
            headers.pop("Transfer-Encoding", None)
            return self.send_reply(status, headers, content)

        def send_reply(self, status, headers, content):
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_PUT = do_HEAD = do_DELETE = handle_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server, monkeypatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        try:
            yield
        finally:
            server.shutdown()


def test_s3_archive_behaves_like_local_archive(remote, store, cli, tmp_path):
    run_result = cli("run", remote.config, "--json")
    local = remote.create_sibling("local").set(data={"source": str(remote.days)}, archive={"path": None}).publish()
    assert (run_result.json["model_sha256"], remote.open().read_manifest().key) == (local.model_sha256, local.key)
    archive = f"{remote.url}/archive"
    verification = cli("verify", archive, "--replay", "--json").json
    assert (verification["status"], verification["replayed"], verification["leftovers"]) == (
        "verified",
        [local.version],
        [],
    )
    for command in (
        ("promote", remote.config, "--reason", "test"),
        ("predict", archive, f"{remote.url}/days/2024-01-24.csv", "--to", tmp_path / "scores.csv"),
        ("check", f"{remote.url}/days/2024-01-24.csv", "--label", "event"),
        ("report", archive, "--to", tmp_path / "page.html"),
        ("lineage", archive, "--to", tmp_path / "lineage"),
        ("export", archive, "--to", tmp_path / "all.zip", "--with-data"),
        ("verify", tmp_path / "all.zip"),
    ):
        assert cli(*command).code == 0, command
    assert (tmp_path / "page.html").read_bytes() == store.files.cat_file(run_result.json["report"])
    written = b"".join(store.files.cat(store.files.find(archive)).values()) + (run_result.out + run_result.err).encode()
    entries = "".join(entry.model_dump_json() for entry in remote.open().log.entries).encode()
    assert not any(secret.encode() in written + entries for secret in (ACCESS_KEY, SECRET_KEY, store.endpoint))
    store.files.pipe_file(f"{archive}/{local.evaluated.fit.model}", b"another model")
    assert cli("verify", archive).code == 4 and get_listening_addresses(store.process) == {"127.0.0.1"}


def test_later_run_fetches_only_changed_files(remote, store, monkeypatch):
    remote.publish(get_day(22))
    path = f"{remote.url}/days/2024-01-16.csv"
    store.files.pipe_file(path, store.files.cat_file(path).replace(b",0\n", b",1\n", 1))
    fetched = set()

    def record_download(request, status):
        if request.command == "GET" and request.path.endswith(".csv"):
            fetched.add(request.path.rpartition("/")[2])
        return status

    with run_proxy(store, monkeypatch, record_download):
        assert remote.publish(get_day(22)).version == "2024-01-23.2"
    assert fetched == {"2024-01-16.csv"}


def test_s3_source_patterns_match_like_local_paths(store, tmp_path):
    for name in (
        "a b/date=2024-01-01/p.csv",
        "a b/c.csv",
        "a b/_SUCCESS",
        "a b/.hidden.csv",
        "a b/archive/x.csv",
        "d.csv",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    store.files.put(f"{tmp_path}/", "team/shapes/", recursive=True)
    for source in ("a b", "a b/", "d.csv", "a b/*.csv", "**/?.csv"):
        remote_files = find_files(f"s3://team/shapes/{source}", tmp_path, "s3://team/shapes/a b/archive")
        local_files = find_files(source, tmp_path, str(tmp_path / "a b" / "archive"))
        assert [(file.name, file.identity) for file in remote_files] == [
            (file.name, file.identity) for file in local_files
        ]
    with pytest.raises(Refusal, match="holds no data file"):
        find_files("s3://team/shapes/a", tmp_path)


def test_init_accepts_s3_source(store, tmp_path, cli):
    frame = simulate_table()
    store.files.pipe_file("team/one/all.csv", frame.filter(get_day(23) >= DAY).write_csv().encode())
    config = tmp_path / "new" / "foldproof.toml"
    assert cli("init", "s3://team/one", "--label", "event", "--label-delay", "0d", "--to", config).code == 0
    assert load_config(config).data.source == "s3://team/one"


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@team/a", "s3://team/a?X-Amz-Signature=hunter2", "https://u:hunter2@h/a"]
)
def test_url_with_secret_is_rejected_without_echoing_it(project, cli, url):
    results = [cli("versions", url), cli("init", url), cli("run", project.set(archive={"path": url}).config)]
    assert all(
        result.code == 2 and "never into a URL" in result.err and "hunter2" not in result.err for result in results
    )


def test_url_is_rejected_as_local_path(published, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    results = [
        cli(command, published.config, "--to", "s3://team/out.html") for command in ("export", "report", "lineage")
    ]
    results += [cli("keys", "new", "s3://team/key"), cli("run", published.set(archive={"key": "s3://team/key"}).config)]
    assert all(result.code == 2 and "URL" in result.err for result in results) and not list(tmp_path.rglob("s3:"))


def test_invalid_credentials_error_names_variables(remote, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
        denied = cli("run", remote.config)
        patch.delenv("AWS_SECRET_ACCESS_KEY"), patch.delenv("AWS_ACCESS_KEY_ID")
        for result in (denied, cli("verify", remote.config)):
            assert result.code == 2 and "AWS_PROFILE" in result.err and "hunter2" not in result.err


def test_missing_s3_extra_error_names_install_command(remote, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "s3fs", None)
        assert "lightgbm,postgres,redis,s3]'" in cli("run", remote.config).err


def test_missing_s3_archive_is_reported(remote, cli):
    assert "no archive at" in cli("versions", f"{remote.url}/archiv").err


def test_missing_bucket_is_reported_and_not_created(remote, store, cli):
    results = [cli("verify", "s3://absent/a"), cli("init", "s3://absent/a"), cli("init", "s3://absent")]
    results.append(cli("run", remote.set(archive={"path": "s3://absent/a"}).config))
    assert all(result.code == 2 and "Create the bucket" in result.err for result in results) and not store.files.exists(
        "absent"
    )


def test_archive_prefix_with_unrelated_files_is_rejected(remote, cli):
    assert "holds other files" in cli("run", remote.set(archive={"path": remote.url}).config).err


@pytest.mark.parametrize("forced_status", [200, 501])
def test_store_without_conditional_writes_is_rejected(remote, store, cli, monkeypatch, forced_status):
    with run_proxy(
        store, monkeypatch, lambda request, status: forced_status if "If-None-Match" in request.headers else status
    ):
        refused = cli("run", remote.config)
    assert refused.code == 2 and "does not enforce conditional writes" in refused.err
    assert not S3Store(f"{remote.url}/archive").list_names("log")


def test_commit_succeeds_when_response_is_lost(store, monkeypatch):
    with run_proxy(store, monkeypatch, lambda request, status: 500 if request.command == "PUT" else status):
        S3Store("s3://team/lost").write("log/1", b"ours", exclusive=True)
        with pytest.raises(FileExistsError):
            S3Store("s3://team/lost").write("log/1", b"theirs", exclusive=True)
    assert store.files.cat_file("team/lost/log/1") == b"ours"


def test_concurrent_writers_commit_exactly_once(remote, server, cli, tmp_path):
    assert remote.run("2023-01-01").status == "refused"  # creates the signing key
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "foldproof", "run", remote.config, "--json"],
            env=os.environ | {"FOLDPROOF_HOME": str(tmp_path / machine), "FOLDPROOF_KEY": str(get_key_path(None))},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for machine in "ab"
    ]
    loser, winner = sorted(
        (json.loads(run.communicate()[0]) for run in processes),
        key=lambda run_result: run_result["status"] == "published",
    )
    assert winner["status"] == "published"
    assert loser["status"] == "unchanged" or "Another run wrote" in loser["message"]
    assert cli("verify", remote.config, "--json").json["versions"] == ["2024-01-24.1"]

    config = load_config(remote.config)
    writers = [ArchiveWriter(open_config_store(config), config) for _ in "ab"]
    with ThreadPoolExecutor(2) as pool:
        failures = [
            future.exception()
            for future in [
                pool.submit(writer.append, KeyAddedEvent(key="0" * 64), str(id(writer))) for writer in writers
            ]
        ]
    assert sorted(map(type, failures), key=str) == [type(None), UsageError]
    assert len(remote.open().log.entries) == 3 and cli("verify", remote.config).code == 0


def test_conditional_write_conflict_is_retried(store, monkeypatch):
    conflicts = iter([(409, "ConditionalRequestConflict")] * 3)
    with run_proxy(
        store, monkeypatch, intercept=lambda request: next(conflicts, None) if request.command == "PUT" else None
    ):
        S3Store("s3://team/conflict").write("log/1", b"ours", exclusive=True)
    assert store.files.cat_file("team/conflict/log/1") == b"ours"


def test_conditional_write_probe_passes_when_response_is_lost(store, monkeypatch):
    S3Store("s3://team/probe").write("log/1", b"ours", exclusive=True)
    with run_proxy(
        store, monkeypatch, lambda request, status: 500 if (request.command, status) == ("PUT", 200) else status
    ):
        S3Store("s3://team/probe").require_exclusive_writes()
    assert store.files.find("team/probe") == ["team/probe/log/1"]


def test_prefix_limited_credentials_are_sufficient(remote, store, cli, monkeypatch):
    root = remote.url.removeprefix("s3://team/")

    def get_object_key(request):
        url = urlsplit(request.path)
        return unquote(url.path).removeprefix("/team").lstrip("/") or parse_qs(url.query).get("prefix", [""])[0]

    def enforce_prefix_policy(request, status):
        allowed = get_object_key(request).startswith((f"{root}/days/", f"{root}/archive/"))
        return status if allowed and status != 404 else 403

    with run_proxy(store, monkeypatch, enforce_prefix_policy):
        remote.publish()
        assert len(find_files(f"{remote.url}/days/*.csv", remote.directory)) == 24
        assert cli("prune", remote.config, "--before", "2024-01-24").code == 0
        store.files.rm(f"{remote.url}/archive/{remote.open().read_manifest().evaluated.predictions}")
        assert "is missing from the archive" in cli("verify", f"{remote.url}/archive").out
        assert "what they may do" in cli("versions", f"{remote.url}/elsewhere").err
    with run_proxy(
        store,
        monkeypatch,
        lambda request, status: 403 if "/team/" + root + "/archive/objects/" in request.path else status,
    ):
        denied = cli("verify", remote.config)
    assert denied.code == 2 and "what they may do" in denied.err


def test_delayed_prune_delete_does_not_corrupt_concurrent_commit(remote, store, cli, monkeypatch, tmp_path):
    old = remote.publish(get_day(22))
    remote.publish()
    cli("promote", remote.config, "--reason", "test")
    delete_started, committed = threading.Event(), threading.Event()

    def delay_delete(request):
        if request.command == "DELETE" and "/partial/" not in request.path:
            delete_started.set()
            committed.wait()

    with run_proxy(store, monkeypatch, intercept=delay_delete):
        other_environment = os.environ | {
            "FOLDPROOF_HOME": str(tmp_path / "other"),
            "FOLDPROOF_KEY": str(get_key_path(None)),
        }
        command = [sys.executable, "-m", "foldproof", "prune", remote.config, "--before", "2024-01-24", "--json"]
        with subprocess.Popen(command, env=other_environment, stdout=subprocess.PIPE) as pruning:
            try:
                assert delete_started.wait(120)
                republished = remote.publish(get_day(22))
            finally:
                committed.set()
            assert json.loads(pruning.communicate()[0])["files"] > 0
    verification = cli("verify", remote.config, "--json")
    assert (verification.code, verification.json["pruned"]) == (
        0,
        [old.version],
    ) and republished.version in verification.json["versions"]


def test_prune_reports_remaining_object_versions_until_it_may_delete_them(published, store, cli, monkeypatch):
    published.publish(get_day(22))
    store.files.mkdir("versioned")
    store.files.make_bucket_versioned("versioned")
    store.files.put(f"{published.archive}/", "versioned/archive/", recursive=True)
    prune = ("prune", published.set(archive={"path": "s3://versioned/archive"}).config, "--before", "2024-01-24")

    def list_versioned_keys():
        listing = store.files.call_s3("list_object_versions", Bucket="versioned", Prefix="archive/")
        return {copy["Key"].removeprefix("archive/") for copy in listing["Versions"]}

    for forbidden in ("?versions", "versionId="):
        with run_proxy(
            store, monkeypatch, intercept=lambda request, word=forbidden: word in request.path and (403, "AccessDenied")
        ):
            hidden = cli(*prune, "--json").json
            assert "NOT removed" in cli(*prune).out
        assert hidden["files"] == 0 and hidden["remaining"] and set(hidden["remaining"]) <= list_versioned_keys()
    result = cli(*prune, "--json").json
    assert (result["files"], result["remaining"]) == (len(hidden["remaining"]), [])
    assert list_versioned_keys().isdisjoint(hidden["remaining"]) and cli("verify", published.config).code == 0


def test_store_outage_during_verify_is_not_reported_as_corruption(remote, store, cli, monkeypatch):
    remote.publish()
    requests = []
    with run_proxy(store, monkeypatch, intercept=requests.append):
        assert cli("verify", remote.config).code == 0
    # The midpoint falls in the file checks, and the last request in the recomputation of the version.
    for success_count in (len(requests) // 2, len(requests) - 1):
        responses = chain(repeat(None, success_count), repeat((503, "ServiceUnavailable")))
        with run_proxy(store, monkeypatch, intercept=lambda _, responses=responses: next(responses)):
            failed = cli("verify", remote.config)
        assert failed.code == 2 and "Check that the store is up" in failed.err


def test_store_crash_during_publication_leaves_archive_intact(remote, store, cli, monkeypatch):
    remote.publish(get_day(22))
    writes = count(1)

    def kill_on_fourth_write(request):
        if request.command == "PUT" and "/partial/" not in request.path and next(writes) == 4:
            store.close()

    with run_proxy(store, monkeypatch, intercept=kill_on_fourth_write):
        failed = cli("run", remote.config)
    assert store.process.poll() is not None
    store.start()
    assert failed.code == 2 and "Check that the store is up" in failed.err
    assert cli("verify", remote.config, "--json").json["versions"] == ["2024-01-23.1"]
    assert remote.publish().version == "2024-01-24.1"
