"""The HTTP API on a real socket: routes, access, status, metrics, OpenAPI and model reloading."""

import signal
import socket
import sys
import threading

import jsonschema
import polars as pl
import pytest
from api_client import get_metric, read_metrics, start_api
from replicas import Replicas, create_history_project, list_day_rows
from simulator import IN_TEST, simulate_table, wait_until

import foldproof
from foldproof.config import load_config
from foldproof.registry.champion import promote_version, roll_back_champion
from foldproof.serving.http import MAX_REQUEST_BYTES
from foldproof.serving.models import ServingModels

pytestmark = pytest.mark.slow

ROWS = simulate_table().filter(IN_TEST).drop("event", "when").head(120)
ROW = ROWS.row(0, named=True)
FIRST_VERSION, TOKEN = "2024-01-24.1", "a-long-enough-secret"


def validate_schema(document, schema, value):
    jsonschema.validate(value, schema | {"components": document["components"]})


def validate_request(document, body):
    validate_schema(
        document, document["paths"]["/score"]["post"]["requestBody"]["content"]["application/json"]["schema"], body
    )


def validate_response(document, response):
    """Assert that `document` describes the status, media type, headers and body of `response`."""
    operation = document["paths"][response.url.path][response.request.method.lower()]
    described = operation["responses"][str(response.status_code)]
    media_type = response.headers["content-type"].split(";")[0]
    body = response.json() if media_type == "application/json" else response.text
    validate_schema(document, described["content"][media_type]["schema"], body)
    assert all(name in response.headers for name in described.get("headers", ()))


@pytest.fixture(scope="module")
def client(published_once):
    with start_api(published_once) as client:
        yield client


@pytest.fixture(scope="module")
def document(client):
    return client.get("/openapi.json").json()


def test_api_matches_python_scores_and_reasons(client, published_once):
    expected = foldproof.load(published_once.config).predict(ROWS, reasons=2)
    results = client.post("/score?reasons=2", json=ROWS.to_dicts()).json()
    assert [result["score"] for result in results] == expected["score"].to_list()
    assert [result["reasons"] for result in results] == [
        list(filter(None, reasons)) for reasons in expected["reason_1", "reason_2"].rows()
    ]
    assert client.post("/score?reasons=2", json=ROW).json() == results[0]
    assert (results[0]["id"], results[0]["version"]) == (ROW["id"], FIRST_VERSION)


def test_empty_list_returns_empty_list(client):
    assert client.post("/score", json=[]).json() == []


def test_health_reports_version(client):
    assert client.get("/health").json() == {"status": "ok", "version": FIRST_VERSION}


def test_wrong_method_lists_routes(client):
    response = client.get("/score")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert "POST /score" in response.json()["error"]


def test_openapi_describes_real_requests_and_responses(client, document):
    for body in (ROW, ROWS.to_dicts(), ROW | {"id": "a", "amount": None, "signal": 1e6, "shop": "new"}):
        validate_request(document, body)
        response = client.post("/score?reasons=2", json=body)
        validate_response(document, response)
    assert response.json().keys() >= {"id", "gaps", "unseen", "unusual", "reasons"}
    assert response.json().keys() <= document["components"]["schemas"]["Result"]["properties"].keys()
    for path in ("/ready", "/health", "/metrics"):
        validate_response(document, client.get(path))


@pytest.mark.parametrize("row", [{"amount": 1}, ROW | {"flag": 0.5}, ROW | {"count": True}, ROW | {"id": [1]}])
def test_openapi_rejects_rows_of_other_types(document, row):
    with pytest.raises(jsonschema.ValidationError):
        validate_request(document, row)


def test_openapi_lists_identifiers_as_optional(document):
    row = document["components"]["schemas"]["Row"]
    assert row["properties"].keys() - set(row["required"]) == {"id", "when", "who"}


def test_api_with_history_and_shadow_matches_its_openapi_document(tmp_path):
    row = list_day_rows(24)[0]
    with start_api(create_history_project(tmp_path / "project"), shadow=FIRST_VERSION) as client:
        document = client.get("/openapi.json").json()
        validate_request(document, row)
        with pytest.raises(jsonschema.ValidationError):
            validate_request(document, row | {"when": None})
        scored = client.post("/score", json=row)
        stale = client.post("/score", json=list_day_rows(35)[0])
        responses = [scored, stale, client.get("/ready"), client.get("/health")]
        assert get_metric(read_metrics(client), "model_info", role="shadow", version=FIRST_VERSION) == 1
    assert [response.status_code for response in responses] == [200, 409, 503, 200]
    assert responses[-1].json()["status"] == "unavailable" and "too old" in responses[-2].json()["reason"]
    assert {"shadow_score"} <= scored.json().keys() <= document["components"]["schemas"]["Result"]["properties"].keys()
    for response in responses:
        validate_response(document, response)


@pytest.mark.parametrize(
    ("request_", "status", "problem"),
    [
        ({"content": b"{"}, 400, "must be a JSON object"),
        ({"json": ROW, "params": {"reasons": "-1"}}, 400, "from 0 to 50"),
        ({"json": ROW, "params": {"dry_run": "maybe"}}, 400, "true or false"),
        ({"json": ROW, "params": {"dry-run": "true"}}, 400, "spelled `dry_run`"),
        ({"json": [ROW, 3]}, 422, "Row 2 is not a JSON object"),
        ({"json": [ROW, {"signal": 1}]}, 422, "Row 2 has no column 'amount'"),
        ({"json": [ROW, ROW | {"amount": "much"}]}, 422, "row 2, column 'amount': text in a column of numbers"),
        ({"json": ROW | {"shop": [1]}}, 422, "nested values"),
        ({"content": iter([b" " * MAX_REQUEST_BYTES, b" "])}, 413, "Send fewer rows"),
        ({"json": ROW, "headers": {"Origin": "https://example.org"}}, 403, "only programs"),
        ({"json": ROW, "headers": {"Host": "example.org"}}, 403, "only programs"),
    ],
)
def test_invalid_request_returns_status_and_message(client, document, request_, status, problem):
    response = client.post("/score", **request_)
    assert response.status_code == status and problem in response.json()["error"]
    validate_response(document, response)


def test_non_loopback_host_requires_token(published_once, cli):
    result = cli("api", published_once.config, "--host", "0.0.0.0", "--port", "0")
    assert result.code == 2 and "FOLDPROOF_API_TOKEN" in result.err


def test_token_is_required_except_for_status_routes(published_once):
    expected = {f"Bearer {TOKEN}": 200, f"bearer {TOKEN}": 200, f"BEARER  {TOKEN}": 200}
    expected |= dict.fromkeys(["Bearer wrong", f"Bearer {TOKEN.upper()}", f"Basic {TOKEN}", TOKEN, "Bearer"], 401)
    with start_api(published_once, TOKEN) as client:
        statuses = {
            value: client.post("/score", json=ROW, headers={"Authorization": value}).status_code for value in expected
        }
        assert statuses == expected
        paths = ("/health", "/ready", "/metrics", "/openapi.json")
        assert [client.get(path).status_code for path in paths] == [200, 200, 401, 401]


def test_metrics_count_the_responses(published):
    broken = ROW | {"id": 1, "amount": None, "shop": "secret-shop", "signal": 1e6, "secret-key": None}
    rows = [*ROWS.to_dicts(), broken]
    with start_api(published) as client:
        results = [*client.post("/score", json=rows[:-1]).json(), client.post("/score", json=broken).json()]
        client.post("/score?dry_run=true", json=broken | {"id": 2})
        client.post("/score", json=ROW | {"count": "secret-text"})
        client.get("/secret-path")
        text, metrics = client.get("/metrics").text, read_metrics(client)
    assert "secret" not in text
    assert [get_metric(metrics, "requests_total", route="/score", status=status) for status in ("200", "422")] == [3, 1]
    assert get_metric(metrics, "requests_total", route="other", status="404") == 1
    assert get_metric(metrics, "request_duration_seconds_count", route="/score") == 4
    assert get_metric(metrics, "score_count") == len(rows)
    assert get_metric(metrics, "score_bucket", le="0.1") == sum(result["score"] <= 0.1 for result in results)
    assert get_metric(metrics, "alerts_total") == sum(result["alert"] for result in results) > 0
    assert get_metric(metrics, "flagged_rows_total") == 1
    assert (
        get_metric(metrics, "missing_values_total", column="patchy") == sum(row["patchy"] is None for row in rows) > 0
    )
    for flag, column in {"missing": "amount", "unseen": "shop", "unusual": "signal", "refused": "count"}.items():
        assert get_metric(metrics, f"{flag}_values_total", column=column) == 1
    assert get_metric(metrics, "model_info", role="main", version=FIRST_VERSION) == get_metric(metrics, "ready") == 1
    assert get_metric(metrics, "ingestion_age_seconds") > 0


def test_server_answers_503_while_the_model_loads(published_once, document, monkeypatch):
    may_load, load = threading.Event(), ServingModels.load
    monkeypatch.setattr(ServingModels, "load", lambda *arguments: may_load.wait(60) and load(*arguments))
    with start_api(published_once, wait=False) as client:
        responses = [client.get("/ready"), client.get("/health"), client.post("/score", json=ROW)]
        metrics = read_metrics(client)
        may_load.set()
        for response in responses:
            assert response.status_code == 503 and "loading" in response.text
            validate_response(document, response)
        assert get_metric(metrics, "ready") == 0
        wait_until(lambda: client.get("/ready").json() == {"status": "ready", "version": FIRST_VERSION}, 30, 0.02)


def test_unreachable_store_gives_503_with_the_reason(published, document, monkeypatch):
    pytest.importorskip("redis", reason="the extra redis is not installed")
    with socket.socket() as unreachable:  # bound but not listening, so it refuses connections
        unreachable.bind(("127.0.0.1", 0))
        monkeypatch.setenv("STORE", f"redis://:hunter2@127.0.0.1:{unreachable.getsockname()[1]}")
        with start_api(published.set(serving={"store": "env:STORE"}), wait=False) as client:
            wait_until(lambda: "env:STORE" in client.get("/ready").text, 30, 0.02)
            responses = [client.get("/ready"), client.post("/score", json=ROW), client.get("/health")]
            assert get_metric(read_metrics(client), "ready") == 0
    assert [response.status_code for response in responses] == [503, 503, 200]
    assert responses[-1].json()["status"] == "unavailable"
    for response in responses:
        assert "env:STORE" in response.text and "hunter2" not in response.text
        validate_response(document, response)


def test_api_recovers_from_an_unresponsive_store(published, redis_server):
    with start_api(published.set(serving={"store": "env:REDIS_URL"})) as client:
        expected = client.post("/score?dry_run=true", json=ROW).json()
        redis_server.process.send_signal(signal.SIGSTOP)
        response = client.post("/score", json=ROW)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert [client.get(path).json()["status"] for path in ("/ready", "/health")] == ["unavailable"] * 2
        redis_server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: client.get("/ready").is_success, 30, 0.05)
        assert client.post("/score", json=ROW).json() == expected


def test_dry_run_stores_nothing(published):
    with start_api(published) as client:
        expected = client.post("/score?dry_run=true", json=ROW).json()
        assert client.post("/score?dry_run=true", json=[ROW]).json() == [expected]
        assert not Replicas(published).read_entries()
        assert client.post("/score?dry_run=false", json=ROW).json() == expected
        assert [entry.kind for entry in Replicas(published).read_entries()] == ["event", "prediction"]


def test_archive_without_champion_ends_the_command(project, cli):
    project.write(simulate_table()).set(promotion="manual", imbalance={"strategies": "none"}).publish()
    result = cli("api", project.config, "--port", "0")
    assert (result.code, result.out) == (2, "") and "champion" in result.err


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--version", "2020-01-01.1"], "2020-01-01.1"),
        (["--shadow", "2020-01-01.1"], "2020-01-01.1"),
        (["--workers", "0"], "--workers must be at least 1"),
        (["--shutdown-timeout", "-1"], "--shutdown-timeout must be from 0"),
    ],
)
def test_invalid_option_ends_the_command(published_once, cli, arguments, problem):
    result = cli("api", published_once.config, "--port", "0", *arguments)
    assert (result.code, result.out) == (2, "") and problem in result.err


def test_corrupt_model_ends_the_command(published, cli):
    (published.archive / published.open().read_manifest().evaluated.fit.model).unlink()
    result = cli("api", published.config, "--port", "0")
    assert (result.code, result.out) == (4, "") and "cannot be used" in result.err


def test_missing_extra_ends_the_command(published, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    result = cli("api", published.set(serving={"store": "redis://127.0.0.1:1"}).config, "--port", "0")
    assert (result.code, result.out) == (2, "") and "extra 'redis'" in result.err


def test_api_keeps_serving_while_log_changes(published):
    second_version = published.set(promotion="manual", model={"max_depth": 2}).publish().version
    config = load_config(published.config)
    with start_api(published) as client:

        def wait_for_version(version):
            return wait_until(
                lambda: client.post("/score", json=ROW | {"id": None}).json()["version"] == version,
                timeout=30,
                poll_interval=0.01,
            )

        promote_version(config, second_version, "a test", force=True)
        wait_for_version(second_version)
        roll_back_champion(config, None, "a test")
        wait_for_version(FIRST_VERSION)
        (published.archive / "log" / "00000005.json").write_text("damaged")
        wait_until(lambda: client.get("/health").json() == {"status": "behind", "version": FIRST_VERSION}, timeout=30)
        wait_for_version(FIRST_VERSION)


@pytest.mark.parametrize("learner", ["xgboost", "lightgbm", "naive_bayes"])
def test_reason_is_the_feature_that_raised_the_score(project, learner):
    pytest.importorskip("lightgbm", reason="the extra lightgbm is not installed")
    project.write(simulate_table()).set(imbalance={"strategies": "none"})
    project.set(model={"learner": learner, "n_estimators": None if learner == "naive_bayes" else 20})
    typical_row = {"amount": 15.0, "signal": -0.5, "patchy": 0.0, "count": 1, "flag": False, "shop": "fuel"}
    rows = pl.DataFrame([typical_row | {"signal": 3.0}, typical_row | {"count": 8}])
    scored = foldproof.load(project.config, project.publish().version).predict(rows.to_pandas(), reasons=7)
    assert scored["reason_1"].tolist() == ["signal", "count"] and scored["reason_7"].isna().all()
