"""Metrics by segment, on test and production rows."""

from pathlib import Path

import polars as pl
import pytest
from simulator import DAY, IN_TEST, forge_version, get_day, replace_path, set_where, simulate_table
from sklearn.metrics import average_precision_score

import foldproof
from foldproof.config import load_config

FRAME = simulate_table(days=26).with_columns(
    land=pl.when(pl.col("id") % 100 == 0).then(pl.lit("tiny")).otherwise(pl.format("<b>{}", pl.col("id") % 3))
)
FRAME = FRAME.with_columns(set_where(pl.col("id") % 20 == 1, column, "one person") for column in ("who", "land"))


def test_segment_metrics_match_predict(project, cli):
    project.write(FRAME.filter(get_day(23) >= DAY)).set(data={"exclude": ["land"]})
    unsegmented = project.publish()
    first = project.set(evaluation={"segments": ["land", "count"]}).publish()
    assert first.model_sha256 == unsegmented.model_sha256
    rows = FRAME.hstack(foldproof.load(project.config).predict(FRAME, allow_unusual=True))
    outcome = project.write(FRAME).run()
    for breakdown, row_filter in (
        (first.segments.test[0], IN_TEST),
        (outcome.manifest.segments.production[0], get_day(24) == DAY),
    ):
        assert {segment.value for segment in breakdown.segments} == {"<b>0", "<b>1", "<b>2"}
        assert breakdown.other_rows == rows.filter(row_filter, pl.col("land").is_in(["tiny", "one person"])).height > 0
        for segment in breakdown.segments:
            segment_rows, rate = rows.filter(row_filter, land=segment.value), segment.alert_rate
            assert segment.average_precision.value == pytest.approx(
                average_precision_score(segment_rows["event"], segment_rows["score"])
            )
            assert rate.value == pytest.approx(segment_rows["alert"].mean()) and rate.low <= rate.value < rate.high
    page = Path(outcome.report).read_text()
    assert "&lt;b&gt;0" in page and "By count, on the test rows" in page and "one person" not in page
    assert cli("monitor", project.config, "--json").json["segments"][0]["column"] == "land"
    assert cli("verify", project.config).code == 0

    def forge(manifest, _):
        return replace_path(
            replace_path(manifest, "segments.test.0.segments.0.rows", 11), "segments.forward.0.other_rows", 0
        )

    forge_version(project, forge)
    output = cli("verify", project.config).out
    assert "the test's segments" in output and "the production segments" in output


@pytest.mark.parametrize("column", ["id", "WHO", "shop", "event"])
def test_identifier_or_label_is_rejected_as_segment(project, column):
    project.set(history={"by": ["shop"]}, evaluation={"segments": [column]})
    with pytest.raises(foldproof.UsageError, match="cannot be a segment"):
        load_config(project.config)
