"""Score the NIFTY 50's day so far, from Dhan's live market feed. It only listens, and places no orders.

    DHAN_CLIENT_ID=... DHAN_ACCESS_TOKEN=... uv run python examples/nifty/live.py CSV_DIRECTORY [VERSION]

The files must reach the last trading day. Each line of output is a shadow score: the model's score if the
day closed now. Without a VERSION, the champion scores.
"""

import json
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl
from dhanhq import DhanContext, MarketFeed
from prepare import derive_features, read_prices
from websockets.exceptions import WebSocketException

import foldproof

NIFTY = 13
CONFIG = Path(__file__).with_name("foldproof.toml")
MAX_RETRY_DELAY = 60  # seconds, between connection attempts
MAX_TRADING_GAP_DAYS = 5  # days from one trading day to the next
EXCHANGE_ZONE = ZoneInfo("Asia/Kolkata")
TRADING_HOURS = ("09:15", "15:30")


@dataclass(frozen=True)
class Bar:
    """The high, low and latest price of one trading day."""

    day: date
    high: float
    low: float
    close: float


class DatedMarketFeed(MarketFeed):
    """A client that keeps the date of a packet's last trade time, `LTT`, which `MarketFeed` discards."""

    def utc_time(self, epoch_time: int) -> date | None:
        """Return the trade's date, or None for 0. Trading hours have the same date in UTC as in India."""
        return datetime.fromtimestamp(epoch_time, UTC).date() if epoch_time else None


def iter_packets(client_id: str, token: str, initial_retry_delay: float = 1) -> Iterator[dict]:
    """Yield packets until Dhan sends a disconnect packet. Reconnect with exponential backoff after an error."""
    close_events = []
    feed = DatedMarketFeed(DhanContext(client_id, token), [(MarketFeed.IDX, str(NIFTY), MarketFeed.Quote)], "v2")
    feed.on_close, retry_delay = close_events.append, initial_retry_delay
    try:
        while not close_events:
            try:
                feed.ws = None
                feed.run_forever()
                while not close_events:
                    # The client prints its own messages, and standard output is for scores.
                    with redirect_stdout(sys.stderr):
                        packet = feed.get_data()
                    if isinstance(packet, dict):
                        retry_delay = initial_retry_delay
                        yield packet
            except (OSError, WebSocketException, struct.error) as error:
                # Only its type, since its message may contain the URL with the token.
                print(f"No connection ({type(error).__name__}). Trying again in {retry_delay:g} s.", file=sys.stderr)
                time.sleep(retry_delay)
                retry_delay = min(2 * retry_delay, MAX_RETRY_DELAY)
    finally:
        with redirect_stdout(sys.stderr):
            feed.close_connection()
        feed.loop.close()


def get_trading_day(packet: dict, now: datetime) -> date | None:
    """Return the date of the packet's last trade. `now` dates a packet without one, and only in trading hours."""
    is_market_open = now.weekday() < 5 and TRADING_HOURS[0] <= f"{now:%H:%M}" <= TRADING_HOURS[1]
    return packet.get("LTT") or (now.date() if is_market_open else None)


def update_bar(bar: Bar | None, packet: dict, day: date | None) -> Bar | None:
    """Return `bar` updated by a packet of the trading day `day`. An undated packet or an older day changes nothing.

    A quote's high and low cover the whole day, so they replace the bar's, and missed ticks have no effect.
    """
    close = float(packet.get("LTP", 0))
    if packet.get("security_id") != NIFTY or not close or day is None or (bar and day < bar.day):
        return bar
    previous = bar if bar and bar.day == day else Bar(day, close, close, close)
    high, low = float(packet.get("high", 0)) or previous.high, float(packet.get("low", 0)) or previous.low
    return Bar(day, max(high, close), min(low, close), close)


def append_bar(prices: pl.DataFrame, bar: Bar) -> pl.DataFrame:
    """Return `prices` with `bar` as the last row. Exit if the preceding trading days are missing."""
    earlier = prices.filter(pl.col("Date") < bar.day)
    if earlier.is_empty() or (bar.day - earlier["Date"].max()).days > MAX_TRADING_GAP_DAYS:
        sys.exit(f"The files lack the trading days before {bar.day}. Download them, and start again.")
    return pl.concat([earlier, pl.DataFrame([[bar.day, bar.high, bar.low, bar.close]], earlier.schema, orient="row")])


def get_exchange_time() -> datetime:
    """Return the current time in the exchange's time zone."""
    return datetime.now(EXCHANGE_ZONE)


def iter_shadow_scores(
    model, prices: pl.DataFrame, ticks: Iterator[dict], get_time=get_exchange_time
) -> Iterator[dict]:
    """Yield a score whenever the day's bar changes, from the same feature code as the training rows."""
    bar = None
    for packet in ticks:
        before, bar = bar, update_bar(bar, packet, get_trading_day(packet, get_time()))
        if bar != before:
            prices = append_bar(prices, bar)
            score = model.predict(derive_features(prices).tail(1)).row(0, named=True)
            yield {
                "date": str(bar.day),
                "close": bar.close,
                **{f"shadow_{name}": value for name, value in score.items()},
            }


if __name__ == "__main__":
    secrets = [os.environ.get(name) for name in ("DHAN_CLIENT_ID", "DHAN_ACCESS_TOKEN")]
    if len(sys.argv) < 2 or not all(secrets) or not any(Path(sys.argv[1]).glob("*.csv")):
        sys.exit(__doc__)
    try:
        model = foldproof.load(CONFIG, *sys.argv[2:3])
        for line in iter_shadow_scores(model, read_prices(Path(sys.argv[1])), iter_packets(*secrets)):
            print(json.dumps(line), flush=True)
    except foldproof.FoldproofError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(0)
    sys.exit("Dhan has ended the feed.")
