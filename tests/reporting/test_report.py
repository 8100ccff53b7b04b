"""The HTML pages and the OpenLineage events."""

import base64
import html
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import jsonschema
import numpy as np
import polars as pl
import pytest
from simulator import IN_TEST, WITHOUT_LABEL_VOLUME, get_day, get_real_data_path, set_where, simulate_table

import foldproof
from foldproof.pipeline.guards import Diagnosis
from foldproof.pipeline.runner import Runner
from foldproof.reporting.blocks import render_markdown
from foldproof.reporting.canvas import MIN_BIN_ROWS, project_sample
from foldproof.reporting.figures import draw_figures
from foldproof.reporting.openlineage import get_dataset_name
from foldproof.reporting.pages import Signing, render_refusal_page, render_version_page
from foldproof.reporting.summary import format_summary
from foldproof.schemas.checks import Check
from foldproof.schemas.ingestion import IngestionRecord

MARKUP = '<script>alert(1)</script><img src=//example.org> $\\frac$ 日本 "&'


@pytest.fixture
def open_page(page):
    """Yield a function that opens a file, and check afterwards that it caused no network request or error."""
    errors, requests = [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("requestfailed", lambda request: errors.append(request.url))
    page.on("dialog", lambda dialog: errors.append("a script ran") or dialog.dismiss())
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)

    def open_file(path):
        page.goto(Path(path).as_uri())
        assert page.evaluate("[...document.images].every(img => img.naturalWidth > 0)")
        return page

    yield open_file
    assert errors == [] and all(url.startswith(("file:", "data:")) for url in requests)


def read_page_text(path):
    """Return the text of the page at `path`, including the text of its figures."""
    text = Path(path).read_text()
    figures = [base64.b64decode(encoded).decode() for encoded in re.findall(r"base64,([\w+/=]+)", text)]
    return re.sub(r"base64,[\w+/=]+", "", text) + " ".join(re.findall(r">([^<]+)<", "".join(figures)))


def test_report_counts_match_lineage(published, cli, open_page):
    path = cli("report", published.config, "--json").json["report"]
    page, lineage, manifest = open_page(path), published.build_lineage(), published.open().read_manifest()
    predictions, synthetic_count = lineage["predictions"], lineage["synthetic"].height
    assert page.inner_text("#verdict").splitlines() == [
        f"0 of {predictions.height:,} evaluated rows are synthetic.",
        "No pre-split oversampling was detected among them.",
        f"The model trained on {synthetic_count:,} synthetic rows, all generated from training rows.",
    ]
    rows = [row.split("\t") for row in page.inner_text("#partitions").splitlines()[-2:]]
    for (role, _, count, positives, synthetic), expected in zip(rows, (synthetic_count, 0), strict=True):
        real_rows = lineage["rows"].filter(role=role)
        assert (count, positives, synthetic) == (
            f"{real_rows.height:,}",
            f"{real_rows['label'].sum():,}",
            f"{expected:,}",
        )
    alerted = predictions.filter(pl.col("score") >= manifest.choice.winner.calibrations[0].threshold)["label"]
    assert page.locator(".confusion td").all_inner_texts()[::2] == [str(alerted.sum()), str((alerted == 0).sum())]
    assert (
        f"{synthetic_count:,} synthetic" in read_page_text(path) and page.inner_text("#model") == manifest.model_sha256
    )
    assert page.locator(".risk").count() == 8 and page.locator("img").count() == 7
    assert f"bootstrap.draws\t{manifest.protocol.bootstrap.draws}" in page.inner_text("#protocol")
    assert Path(path).stat().st_size < 2_000_000


def test_report_verify_command_succeeds(published, cli, open_page):
    page = open_page(cli("report", published.config, "--json").json["report"])
    command = page.inner_text("#command").split()[1:]
    assert cli(*(published.archive if word == "ARCHIVE" else word for word in command)).code == 0


def test_report_fits_phone_and_print(published, cli, open_page):
    page = open_page(cli("report", published.config, "--json").json["report"])
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.pdf().startswith(b"%PDF")


def test_pages_disclose_no_markup_or_row_values(project, open_page):
    frame = simulate_table().with_columns(
        set_where(pl.col("count") == 0, "shop", "secret shop"), pl.col("amount") + 7_000.125
    )
    frame = frame.with_columns(
        pl.col("event").replace_strict({0: "ok", 1: MARKUP}), (pl.col("event") * 2).alias(MARKUP)
    )
    # The ids begin at 2,000,000, since 1,000,000 is also the value of a protocol parameter.
    project.write(frame.with_columns(pl.col("id") + 10**6)).set(data={"positive": MARKUP})
    refused = project.run()
    assert MARKUP.split()[0] in open_page(refused.report).inner_text(".lead")
    outcome = project.set(guards={"accept": {MARKUP: f"because {MARKUP}"}}).run(runner=Runner())
    page = open_page(outcome.report)
    assert f"because {MARKUP}" in page.inner_text("body") and page.locator("script").count() == 0
    assert "waived 1 check" in page.inner_text(".lead")
    for text in (
        read_page_text(outcome.report),
        read_page_text(refused.report),
        render_markdown(format_summary(outcome)),
    ):
        assert not re.search(r"secret shop|card-\d|\b200\d{4}\b|\b70\d\d\.\d", text)


def test_no_check_is_absent_from_a_page(published_once):
    archive = published_once.open()
    manifest = archive.read_manifest()
    repeated_checks = [Check(check="giveaway", status="passed", message="One of many.")] * 60
    names = ["clock", "samplers", "champion", "not yet invented"]
    added = [Check(check=name, status="noted", message=f"Something on {name}.") for name in names]
    checks, signing = [*manifest.checks, *repeated_checks, *added], Signing("key", ["key"])
    version = render_version_page(
        manifest.copy_with(checks=checks), draw_figures(manifest, None, archive.objects), signing
    )
    for page in (
        version,
        render_refusal_page("sim", None, [], checks, IngestionRecord(days=[]), None, archive, signing),
    ):
        text = html.unescape(page.html.decode())
        assert [check.check for check in checks if check.message not in text] == []
        assert [text.count(check.message) for check in added] == [1, 1, 1, 1]


def test_corrupt_champion_is_reported_in_champion_section(published):
    (published.archive / published.open().read_manifest().evaluated.fit.model).write_bytes(b"damaged")
    text = Path(published.set(model={"max_depth": 2}).run().report).read_text()
    section = text.partition("<h3>The champion</h3>")[2].partition("<h3>")[0]
    assert "The champion 2024-01-24.1 can score nothing" in section


def test_projection_shows_no_bin_of_under_ten_rows(project):
    runner = Runner()
    project.write(simulate_table()).publish(runner=runner)
    projection = project_sample(runner.find_result(Diagnosis).diagnostic_sample)
    for counts in (projection.positives, projection.synthetic, projection.negatives):
        assert counts.sum() > 0 and np.all((counts == 0) | (counts >= MIN_BIN_ROWS))


def test_unscored_version_on_categories_alone(project, open_page):
    frame = simulate_table().select("id", "when", "who", "shop", set_where(IN_TEST, "event", 0))
    page = open_page(project.write(frame).run(runner=Runner(), protocol=WITHOUT_LABEL_VOLUME).report)
    assert "This version is unscored" in page.inner_text(".lead") and "cannot be detected" in page.inner_text(
        "#verdict"
    )


def test_tampered_report_is_rejected(published, cli):
    path = Path(cli("report", published.config).out.strip())
    path.write_text(path.read_text().replace("rows are synthetic", "rows are real"))
    assert cli("report", published.config).code == cli("verify", published.config).code == 4


def test_index_links_versions_reruns_and_refusals(published, cli, open_page, tmp_path):
    published.set(model={"max_depth": 2}).publish()
    published.get_refusal_message(get_day(40))
    cli("rollback", published.config, "2024-01-24.1", "--reason", MARKUP)
    index = cli("report", published.archive, "--index", "--to", tmp_path / "site", "--json").json["report"]
    page = open_page(index)
    assert "2024-01-24.1, pinned" in page.inner_text("dl") and MARKUP in page.inner_text("#log")
    for link, expected_text in (
        ("refused 2024-02-10", "The source is stale"),
        ("published 2024-01-24.2", "evaluated rows are synthetic"),
    ):
        open_page(index).get_by_role("link", name=link).click()
        assert expected_text in page.inner_text(".lead")
    assert "stale" in Path(cli("report", published.config, "--refused").out.strip()).read_text()


def test_base_url_adds_report_link(published):
    outcome = published.set(report={"base_url": "https://example.org/fraud/"}).run()
    assert f"[Report](<https://example.org/fraud/reports/{Path(outcome.report).name}>)" in render_markdown(
        format_summary(outcome)
    )


@pytest.fixture
def events(project, server):
    """Return the OpenLineage events of two runs, which use Prefect because the flow sends the events."""
    posted = []

    class CatalogHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            posted.append(json.loads(body) if self.path == "/lineage/api/v1/lineage" else self.path)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), CatalogHandler) as catalog:
        threading.Thread(target=catalog.serve_forever, daemon=True).start()
        project.write(simulate_table()).set(
            openlineage={"file": "events.jsonl", "url": f"http://127.0.0.1:{catalog.server_port}/lineage"}
        )
        foldproof.run(project.config)
        catalog.shutdown()
    foldproof.run(project.config, get_day(40))  # with the catalog gone
    written = [json.loads(line) for line in (project.directory / "events.jsonl").read_text().splitlines()]
    assert posted == written[:2]
    return written


def test_openlineage_events_count_real_and_synthetic_rows(events, project):
    assert [event["eventType"] for event in events] == ["START", "COMPLETE", "START", "FAIL"]
    assert events[0]["run"]["runId"] == events[1]["run"]["runId"] != events[2]["run"]["runId"]
    assert [(dataset["namespace"], dataset["name"]) for dataset in events[1]["inputs"]] == [("file", str(project.days))]
    partitions = events[1]["run"]["facets"]["foldproof_rows"]["partitions"]
    synthetic_count = project.build_lineage()["synthetic"].height
    assert {"name": "test: smote 0.5", "role": "train", "real": 1200, "synthetic": synthetic_count} in partitions
    assert partitions[-1] == {"name": "test", "role": "test", "real": 450, "synthetic": 0}
    assert "stale" in events[3]["run"]["facets"]["errorMessage"]["message"]


def test_openlineage_events_fit_the_published_schema(request):
    schema = json.loads(get_real_data_path("openlineage/OpenLineage.json").read_text())
    for event in request.getfixturevalue("events"):
        jsonschema.validate(event, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("source", "table", "name"),
    [
        ("days/2024-*/*.csv", None, ("file", "/shop/days")),
        ("s3://lake/cards/*.parquet", None, ("s3://lake", "cards")),
        ("postgresql+psycopg://ann:secret@db/shop", "payments", ("postgres://db:5432", "shop.public.payments")),
        ("mysql://db:1/shop?password=secret", "payments", ("mysql://db:1", "shop.payments")),
    ],
)
def test_openlineage_names_source_by_location(source, table, name):
    assert get_dataset_name(source, table, Path("/shop")) == name
