"""The online store in a Redis stream, which several hosts share."""

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from foldproof.exceptions import UsageError
from foldproof.storage.online_store import PAGE_SIZE, TIMEOUT_SECONDS, Entry, LogState, NewEntry, OnlineStore, Page
from foldproof.system.software import import_optional

if TYPE_CHECKING:
    from redis import RedisError

# Each operation is one script, so it is atomic and takes one round trip. A page is returned as one string, because
# redis-py parses a nested reply many times slower.
_LIBRARY = r"""
local stream, counters = KEYS[1], KEYS[2]
local stored = redis.call('HMGET', counters, 'log_id', 'last_sequence', 'deleted_count', 'trimmed_by')
local log_id, last, deleted = stored[1] or '', tonumber(stored[2]) or 0, tonumber(stored[3]) or 0
local trimmed_by = tonumber(stored[4]) or 0

local function save_counters()
  redis.call('HSET', counters, 'log_id', log_id, 'last_sequence', last, 'deleted_count', deleted,
    'trimmed_by', trimmed_by)
end

local function ensure_log(new_id)
  if log_id == '' then
    local newest = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
    log_id, last = new_id, newest and tonumber(string.match(newest[1], '%d+')) or 0
    if not newest then redis.call('DEL', stream) end
  end
end

local function add_entries(lines)
  for kind, key, payload in string.gmatch(lines, '([^\t]*)\t([^\t]*)\t([^\n]*)\n') do
    last = last + 1
    redis.call('XADD', stream, string.format('%d-0', last), 'kind', kind, 'key', key, 'payload', payload)
  end
end

local function format_page(after, limit, with_predictions)
  local lines = {string.format('%s\t%d\t%d\t%d\t%d', log_id, last, deleted, trimmed_by, redis.call('XLEN', stream))}
  for index, entry in ipairs(redis.call('XRANGE', stream, after .. '-1', '+', 'COUNT', limit)) do
    local fields = entry[2]
    local payload = (with_predictions or fields[2] ~= 'prediction') and fields[6] or ''
    lines[index + 1] = string.sub(entry[1], 1, -3) .. '\t' .. fields[2] .. '\t' .. fields[4] .. '\t' .. payload
  end
  return table.concat(lines, '\n')
end
"""
_READ = "return format_page(ARGV[1], ARGV[2], ARGV[3] == '1')"
_APPEND = """
if ARGV[4] ~= '' and last - deleted > tonumber(ARGV[4]) then return false end
ensure_log(ARGV[1])
add_entries(ARGV[2])
save_counters()
return format_page(ARGV[3], 2 ^ 31, false)
"""
_APPEND_LOSS = """
ensure_log(ARGV[1])
last = math.max(last, tonumber(ARGV[3]))
deleted = last - redis.call('XLEN', stream)
add_entries(ARGV[2])
save_counters()
"""
_DELETE = """
if log_id == '' then return end
deleted = deleted + redis.call('XDEL', stream, unpack(ARGV, 2))
trimmed_by = math.max(trimmed_by, tonumber(ARGV[1]))
save_counters()
"""
_ENSURE_SECRET = """
redis.call('HSETNX', counters, 'control_secret', ARGV[1])
return redis.call('HGET', counters, 'control_secret')
"""
_INVALID_URL = "is not a valid Redis URL. In a password, write @ as %40, / as %2F, ? as %3F and # as %23."


class RedisStore(OnlineStore):
    """An online store at the Redis `url`, in two keys that contain `namespace`."""

    def __init__(self, url: str, namespace: str, name: str) -> None:
        super().__init__(name)
        self._redis = redis = import_optional("redis")
        self._keys = [f"foldproof:{{{namespace}}}:{suffix}" for suffix in ("entries", "counters")]
        try:
            # One retry replaces a connection that a restart closed. If it appends twice, replicas apply both alike.
            retry = redis.retry.Retry(redis.backoff.NoBackoff(), 1, (redis.ConnectionError,))
            self._client = redis.Redis.from_url(
                url, socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS, retry=retry
            )
            self._client.connection_pool.make_connection()  # rejects unknown options, without connecting
        except (ValueError, TypeError, redis.RedisError):
            raise UsageError(f"[serving] store: {name} {_INVALID_URL}") from None
        self._scripts = {
            body: self._client.register_script(_LIBRARY + body)
            for body in (_READ, _APPEND, _APPEND_LOSS, _DELETE, _ENSURE_SECRET)
        }

    def read(self, after: int, limit: int = PAGE_SIZE, *, with_predictions: bool = True) -> Page:
        """Read a page in one script."""
        return _parse_page(self._run_script(_READ, after, limit, int(with_predictions)))

    def read_lines(self, after: int, limit: int) -> tuple[LogState, bytes]:
        """Read a page in one script, without parsing its entries."""
        header, _, lines = self._run_script(_READ, after, limit, 0).partition(b"\n")
        return _parse_page(header).state, lines

    def append(self, entries: Sequence[NewEntry], after: int, max_entries: int | None = None) -> Page:
        """Append `entries` in one script."""
        limit = "" if max_entries is None else max_entries
        if not (reply := self._run_script(_APPEND, secrets.token_hex(16), _format_entries(entries), after, limit)):
            raise self.create_full_error()
        return _parse_page(reply)

    def append_loss(self, entry: NewEntry, min_sequence: int) -> None:
        """Append `entry`, and count the entries again."""
        self._run_script(_APPEND_LOSS, secrets.token_hex(16), _format_entries([entry]), min_sequence)

    def ensure_secret(self, candidate: str) -> str:
        """Set `candidate` unless there is a secret, and read it, in one script."""
        return str(self._run_script(_ENSURE_SECRET, candidate).decode())

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def _delete_batch(self, sequences: Sequence[int], archive_sequence: int) -> None:
        self._run_script(_DELETE, archive_sequence, *(f"{sequence}-0" for sequence in sequences))

    def _run_script(self, body: str, *arguments: str | int) -> Any:
        try:
            return self._scripts[body](self._keys, arguments)
        except self._redis.RedisError as error:
            raise self.create_error(self._describe_error(error)) from None

    def _describe_error(self, error: "RedisError") -> str:
        """Describe `error` by its type alone. Its text may quote a part of the URL, or of a row."""
        exceptions = self._redis.exceptions
        descriptions = {
            exceptions.AuthenticationError: "rejected the user name or password.",
            exceptions.NoPermissionError: "denies this user a command. It needs scripts, streams and hashes.",
            exceptions.BusyLoadingError: "is still loading its data.",
            exceptions.OutOfMemoryError: "is full: Redis has reached `maxmemory`. Raise it, or run `foldproof ingest`.",
            exceptions.ReadOnlyError: "is a read-only replica. Name the primary.",
            exceptions.TimeoutError: f"is unreachable: it did not answer within {TIMEOUT_SECONDS} seconds.",
            exceptions.ConnectionError: "is unreachable. Check that Redis is running, and the URL's host and port.",
        }
        return next(
            (description for error_type, description in descriptions.items() if isinstance(error, error_type)),
            "refused a command, as it does when its disk is full. Check the log of Redis.",
        )


def _format_entries(entries: Sequence[NewEntry]) -> str:
    return "".join(f"{kind}\t{key}\t{payload}\n" for kind, key, payload in entries)


def _parse_page(reply: bytes) -> Page:
    header, *lines = reply.decode().split("\n")
    log_id, *counters = header.split("\t")
    last_sequence, deleted_count, trimmed_by, stored_count = map(int, counters)
    state = LogState(log_id, last_sequence, deleted_count, trimmed_by, stored_count != last_sequence - deleted_count)
    rows: list[Any] = [line.split("\t") for line in lines]
    return Page(state, [Entry(int(sequence), kind, key, payload) for sequence, kind, key, payload in rows])
