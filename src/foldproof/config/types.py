"""The value types of settings, with their parsers and validators."""

import codecs
import re
import unicodedata
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal, Self, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from foldproof.exceptions import UsageError, suggest_name

T = TypeVar("T")

S3_SCHEME = "s3://"
ENV_PREFIX = "env:"

# A connection string that is not a URL: libpq's or ODBC's key=value pairs, or a DSN like user:password@host.
_CONNECTION_STRING = re.compile(
    r"(?is)(^|[\s;?&'\"])(password|pwd)\s*=|^[\w.+-]+:.*@"
    r"|^[\s'\"]*(host|hostaddr|dbname|user|uid|driver|dsn|server|database|data source)\s*=[^/]*[\s;]\w[\w ]*="
)
# SQLAlchemy ends a password at its first @, and parses the rest as the host, the database or the query. In
# host:5432/shop?password=a@b, it parses everything from the port to the @ as a password.
_AMBIGUOUS_DATABASE_URL = re.compile(
    r"(?s)(?!sqlite)[\w+]+://([^:/]*:([^@]*@.*|\d+[/?][^@]*=[^@]*)|[^:/]*/[^?]*:[^?]*)@"
)

_MAX_BACKFILL_RUNS = 3_660
_MAX_DAYS = 36_500
_MAX_HOURS = 24 * 3_660


class FrozenModel(BaseModel):
    """The immutable base of config sections and stored records."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced. tools/mypy_plugin.py checks their types."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        return self.model_copy(update=changes)


def normalize_column_name(name: str) -> str:
    """Return the canonical form of `name`, so that headers that differ only in case or whitespace are equal."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def require_choice(name: Any, choices: Iterable[str], description: str) -> Any:
    """Return `name` if it is in `choices`. Otherwise raise a `ValueError` saying that it is not `description`."""
    options = list(choices)
    if name not in options:
        raise ValueError(f"{name!r} is not {description}. {suggest_name(str(name), options)}")
    return name


def parse_days(text: Any) -> int:
    """Parse a duration like "7d" or "2w" into a number of days."""
    match = re.fullmatch(r"(\d+) ?([dw])", text.strip()) if isinstance(text, str) else None
    if not match:
        raise ValueError(f'{text!r} is not a duration. Write whole days or weeks in quotes, like "7d" or "2w".')
    days = int(match[1]) * (7 if match[2] == "w" else 1)
    if days > _MAX_DAYS:
        raise ValueError(f"{text!r} is longer than the limit of {_MAX_DAYS:,} days.")
    return days


def parse_day(day: date | str) -> date:
    """Convert `day`, a date, datetime or ISO date string, to a date. Raise `UsageError` if it is invalid."""
    if isinstance(day, date):
        return day.date() if isinstance(day, datetime) else day
    try:
        return date.fromisoformat(day.strip())
    except ValueError:
        raise UsageError(f"{day!r} is not a day. Write it like 2024-01-31.") from None


def list_backfill_days(first: str, last: str) -> list[date]:
    """Return the as-of dates from `first` to `last`, inclusive."""
    start, end = parse_day(first), parse_day(last)
    if not 0 <= (end - start).days < _MAX_BACKFILL_RUNS:
        raise UsageError(f"A backfill covers 1 to {_MAX_BACKFILL_RUNS:,} days, from the earlier day to the later.")
    return [start + timedelta(offset) for offset in range((end - start).days + 1)]


def _parse_window(text: Any) -> int:
    if (days := parse_days(text)) == 0:
        raise ValueError('a window needs at least "1d".')
    return days


@cache
def load_zone(name: str) -> ZoneInfo:
    """Return the time zone `name` with the rules of the `tzdata` package, which are the same on every host.

    `ZoneInfo` prefers the rules of the operating system, which serve here only for a name that `tzdata` lacks.
    """
    system_zone = ZoneInfo(name)  # This also rejects a name that is a path.
    resource = files("tzdata").joinpath("zoneinfo", *name.split("/"))
    if not resource.is_file():
        return system_zone
    with resource.open("rb") as file:
        return ZoneInfo.from_file(file, key=name)


def _validate_timezone(name: str) -> str:
    try:
        load_zone(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone. {suggest_name(name, available_timezones())}") from None
    return name


def _validate_encoding(name: str) -> str:
    try:
        b"a".decode(name, errors="ignore")
    except LookupError:
        raise ValueError(f'{name!r} is not an encoding. Try "utf-8", "cp1252" or "utf-16".') from None
    return codecs.lookup(name).name


def _validate_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s<>()\\]+", text):
        raise ValueError('this is not an address like "https://example.org/path".')
    return text


def _validate_public_url(text: str) -> str:
    if re.match(r"https?://([^/]*|[^/]*:.*)@", _validate_url(text)):
        raise ValueError("links to this address are shared, so it must not contain a user name or password.")
    return text


def _validate_location(path: str) -> str:
    """Return a path or S3 URL unchanged, or raise a `ValueError` that omits it, since a URL may contain a secret."""
    if "://" not in path and _CONNECTION_STRING.search(path):
        raise ValueError(
            'a libpq or ODBC connection string is not supported. Give a database as a URL like "postgresql://user@host/'
            'shop". Start a path that resembles a connection string with "./".'
        )
    if not path or ("://" in path and not re.fullmatch(r"s3://[\w.-]+(/((?!\?.*=).)*)?", path)):
        raise ValueError(
            'give a path, or a URL like "s3://bucket/prefix". Credentials go into the environment, never into a URL.'
        )
    return path


def _validate_source(source: str) -> str:
    return _validate_variable(source) if source.startswith(ENV_PREFIX) else validate_address(source)


def _validate_store(store: str) -> str:
    return _validate_variable(store) if store.startswith(ENV_PREFIX) else validate_store_address(store)


def _validate_variable(setting: str) -> str:
    if not re.fullmatch(r"[\w.-]+", setting.removeprefix(ENV_PREFIX)):
        raise ValueError('`env:` takes the name of an environment variable, like "env:DATABASE_URL", not its value.')
    return setting


def validate_store_address(address: str) -> str:
    """Return a Redis URL or the path of an SQLite file unchanged, or raise a `ValueError` that does not repeat it."""
    # A connection string without a scheme, like "host:6379,password=secret", must not become a file name.
    if not (is_redis_url(address) or re.fullmatch(r"(sqlite:///)?(?!.*://).+\.(sqlite3?|db)", address)):
        raise ValueError('give a URL like "redis://host:6379/0", or the path of an SQLite file, like "online.sqlite".')
    if _AMBIGUOUS_DATABASE_URL.match(address):
        raise ValueError("the URL is ambiguous. In a user name or password, write @ as %40 and / as %2F.")
    return address


def is_redis_url(address: str) -> bool:
    """Return whether `address` has one of the schemes of redis-py."""
    return address.startswith(("redis://", "rediss://", "unix://"))


def validate_address(address: str) -> str:
    """Return a database URL, S3 URL or path unchanged, or raise a `ValueError` that does not repeat it."""
    if not is_database(address):
        return _validate_location(address)
    if _AMBIGUOUS_DATABASE_URL.match(address):
        raise ValueError(
            "the database URL is ambiguous. In a user name, password or option, write @ as %40 and / as %2F."
        )
    return address


def is_database(source: str) -> bool:
    """Return whether `source` is a database URL: one whose scheme is not that of a file or object store."""
    return bool(re.match(r"(?!(s3|s3a|gs|az|abfss?|hdfs|https?|s?ftp|file)://)[a-z][\w+]*://", source, re.IGNORECASE))


def _parse_timestamp(value: Any) -> str:
    try:
        return datetime.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError(f'{value!r} is not a day or time like "2024-01-31" or "2024-01-31 09:00".') from None


def parse_location(path: str) -> str:
    """Return `path` if it is a local path or an S3 URL, and otherwise raise `UsageError`."""
    try:
        return _validate_location(path)
    except ValueError as error:
        raise UsageError(f"Unsupported location: {error}") from None


def _validate_cluster_address(address: str) -> str:
    if not re.fullmatch(r"local|(tcp|tls)://([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address):
        raise ValueError('give a scheduler\'s address like "tcp://host:8786", or "local".')
    return address


def _parse_hours(text: Any) -> int:
    match = re.fullmatch(r"(\d{1,9}) ?([hdw])", text.strip()) if isinstance(text, str) else None
    hours = int(match[1]) * {"h": 1, "d": 24, "w": 168}[match[2]] if match else 0
    if not 0 < hours <= _MAX_HOURS:
        raise ValueError(f'{text!r} is not a duration from "1h" to "{_MAX_HOURS // 24}d", like "6h" or "7d".')
    return hours


_AS_DAYS = PlainSerializer(lambda days: "all" if days is None else f"{days}d")

Days = Annotated[int, BeforeValidator(parse_days), _AS_DAYS]
WindowDays = Annotated[int, BeforeValidator(_parse_window), _AS_DAYS]
WindowDaysOrAll = Annotated[
    int | None, BeforeValidator(lambda text: None if text == "all" else _parse_window(text)), _AS_DAYS
]
Hours = Annotated[
    int, BeforeValidator(_parse_hours), PlainSerializer(lambda hours: f"{hours}h" if hours % 24 else f"{hours // 24}d")
]
Location = Annotated[str, AfterValidator(_validate_location)]
SourceLocation = Annotated[str, AfterValidator(_validate_source)]
StoreAddress = Annotated[str, AfterValidator(_validate_store)]
Instant = Annotated[str, BeforeValidator(_parse_timestamp)]
TimeUnit = Literal["d", "h", "s", "ms", "us", "ns"]
ClusterAddress = Annotated[str, AfterValidator(_validate_cluster_address)]
Url = Annotated[str, AfterValidator(_validate_url)]
PublicUrl = Annotated[str, AfterValidator(_validate_public_url)]
Zone = Annotated[str, AfterValidator(_validate_timezone)]
Encoding = Annotated[str, AfterValidator(_validate_encoding)]
# A label as TOML allows it: 1, true or "fraud".
LabelValue = Annotated[str, BeforeValidator(str)]
OneOrMore = Annotated[
    tuple[T, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
]
