"""The live NIFTY example, against a mock server on loopback that sends Dhan's documented packets."""

import json
import runpy
import socket
import struct
import threading
from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest
from simulator import ROOT, load_example_settings
from websockets.sync.server import serve

import foldproof

dhanhq = pytest.importorskip("dhanhq", reason="Dhan's client is not installed")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

MONDAY, TUESDAY = date(2024, 4, 29), date(2024, 4, 30)
DISCONNECT = struct.pack("<BHBIH", 50, 10, 0, 0, 807)


def pack_quote(price, high, low, security=13, day=TUESDAY):
    trade_time = int(datetime(day.year, day.month, day.day, 10, tzinfo=UTC).timestamp()) if day else 0
    return struct.pack("<BHBIfHIfIIIffff", 4, 50, 0, security, price, 0, trade_time, 0, 0, 0, 0, 100, 0, high, low)


CONNECTIONS = [
    [struct.pack("<BHBIfI", 6, 16, 0, 13, 100, 0), pack_quote(101, 102, 99), pack_quote(5, 5, 5, security=25)],
    [pack_quote(101, 102, 99), pack_quote(96, 104, 95), DISCONNECT],
]


@pytest.fixture
def live(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "nifty")
    return runpy.run_path(str(ROOT / "examples" / "nifty" / "live.py"))


def receive_packets(live, monkeypatch, connections):
    """Return the packets that the example decodes from a mock server, and the requests that the server received."""
    requests, remaining = [], list(connections)

    def handle_connection(connection):
        requests.append((connection.request.path, json.loads(connection.recv())))
        for packet in remaining.pop(0):
            connection.send(packet)
        connection.socket.shutdown(socket.SHUT_RDWR)

    with serve(handle_connection, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(dhanhq.MarketFeed, "market_feed_wss", f"ws://127.0.0.1:{server.socket.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        return list(live["iter_packets"]("client", "token", initial_retry_delay=0.01)), requests


class RangeModel:
    """Scores a row with its `day_range` feature, which exposes the bar's high and low."""

    def predict(self, features):
        return features.select(score="day_range")


@pytest.mark.parametrize(
    ("timed_packets", "expected"),
    [
        pytest.param(
            [("08:30", pack_quote(100, 120, 80, day=MONDAY)), ("09:20", pack_quote(100, 101, 99))],
            [(MONDAY, 0.4), (TUESDAY, 0.02)],
            id="previous_day_before_open",
        ),
        pytest.param(
            [("08:30", pack_quote(100, 120, 80, day=None)), ("09:20", pack_quote(100, 101, 99, day=None))],
            [(TUESDAY, 0.02)],
            id="no_trade_time",
        ),
        pytest.param(
            [("09:20", pack_quote(100, 101, 99)), ("09:21", pack_quote(100, 120, 80, day=MONDAY))],
            [(TUESDAY, 0.02)],
            id="previous_day_out_of_order",
        ),
        pytest.param(
            [("09:00", pack_quote(100, 120, 80)), ("09:20", pack_quote(100, 101, 99))],
            [(TUESDAY, 0.4), (TUESDAY, 0.02)],
            id="range_reset_at_open",
        ),
        pytest.param(
            [("09:20", pack_quote(98, 0, 0)), ("09:21", pack_quote(100, 0, 0))],
            [(TUESDAY, 0), (TUESDAY, 0.02)],
            id="no_high_or_low",
        ),
    ],
)
def test_bar_contains_only_its_trading_day(live, monkeypatch, timed_packets, expected):
    packets, _ = receive_packets(live, monkeypatch, [[*(packet for _, packet in timed_packets), DISCONNECT]])
    clock = iter(datetime.fromisoformat(f"{TUESDAY} {time}") for time, _ in timed_packets)
    prices = pl.DataFrame({"Date": [date(2024, 4, 26), MONDAY], "High": 120.0, "Low": 80.0, "Close": 100.0})
    lines = live["iter_shadow_scores"](RangeModel(), prices, packets, get_time=lambda: next(clock))
    assert [(date.fromisoformat(line["date"]), line["shadow_score"]) for line in lines] == expected


def test_ticks_update_daily_bar_across_reconnect(project, live, monkeypatch):
    close = 100 * np.exp(np.random.default_rng(0).normal(0, 0.03, 120).cumsum())
    days = pl.date_range(date(2024, 1, 1), date(2024, 4, 29), eager=True)
    prices = pl.DataFrame({"Date": days, "High": close * 1.01, "Low": close * 0.99, "Close": close})
    project.write(live["derive_features"](prices)).replace_settings(
        load_example_settings("nifty") | {"imbalance": {"strategies": "none"}}
    )
    project.set(
        data={"source": "days"}, split={"validation": "20d", "test": "10d", "folds": 1}, model={"n_estimators": 5}
    )
    model = foldproof.load(project.config, project.publish().version)
    ticks, requests = receive_packets(live, monkeypatch, CONNECTIONS)
    lines = list(live["iter_shadow_scores"](model, prices, ticks))

    subscription = {
        "RequestCode": 17,
        "InstrumentCount": 1,
        "InstrumentList": [{"ExchangeSegment": "IDX_I", "SecurityId": "13"}],
    }
    assert requests == [("/?version=2&token=token&clientId=client&authType=2", subscription)] * 2
    closed = pl.concat([prices, pl.DataFrame({"Date": date(2024, 4, 30), "High": 104.0, "Low": 95.0, "Close": 96.0})])
    assert [line["close"] for line in lines] == [101, 96]
    assert lines[-1]["shadow_score"] == model.predict(live["derive_features"](closed))["score"][-1]
