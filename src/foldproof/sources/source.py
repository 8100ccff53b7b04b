"""A whole source: its files, the days that they contain, and the date order that they share."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial

import polars as pl
from cachetools import LRUCache

from foldproof.config.sections import DataSettings, InputColumn
from foldproof.exceptions import EmptySourceError, FoldproofError, Refusal, UsageError, create_refusal, suggest_name
from foldproof.schemas.base import compute_key
from foldproof.schemas.partitions import SourceFileRecord
from foldproof.sources import limits
from foldproof.sources.casting import require_readable_values
from foldproof.sources.files import SourceFile
from foldproof.sources.reader import (
    concat_tables,
    group_by_schema,
    map_file_batches,
    parse_path_columns,
    read_files,
    split_tables,
)
from foldproof.sources.statistics import FileStatistics, add_time_columns, compute_file_statistics, count_labels
from foldproof.sources.tables import FILE_ROW, HeaderValidator, Table, require_header, to_field_name
from foldproof.sources.times import (
    DATE_ORDERS,
    DateOrder,
    find_date_orders,
    join_time_parts,
    read_times,
    require_unswapped_dates,
)
from foldproof.sources.unreadable import (
    FaultTolerance,
    UnreadableFile,
    UnreadableRows,
    infer_file_days,
    read_valid_rows,
)
from foldproof.storage.objects import ObjectStore
from foldproof.system.software import get_software

_FORMATS = {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y", "ymd": "%y/%m/%d"}


def compute_parser_key(data: DataSettings, inputs: Sequence[InputColumn]) -> str:
    """Compute a cache key over the settings and software versions that affect how a file is parsed."""
    unrelated = {"source", "table", "query", "label_delay", "positive", "negative", "max_age", "vanished"}
    return compute_key(data.model_dump(mode="json", exclude=unrelated), inputs, get_software())


class Source:
    """The files of a source, with their statistics and an LRU cache of parsed tables.

    A file with an entry in `cached_statistics` is not read until its rows are requested. With a `tolerance`,
    unreadable rows and files are set aside for the quarantine. Without one, they raise `Refusal`.
    """

    def __init__(
        self,
        files: list[SourceFile],
        data: DataSettings,
        cached_statistics: Mapping[str, FileStatistics],
        max_cache_bytes: int,
        inputs: Sequence[InputColumn] = (),
        tolerance: FaultTolerance | None = None,
    ) -> None:
        self.files = {file.identity: file for file in files}
        self.table_version, self.table_last_day = files[0].table_version, files[0].table_last_day
        self.skipped_names = files[0].skipped_names
        # A file can be exported again, but a table's row without a time would refuse every run until it is edited.
        self._allow_undated = bool(files[0].suffix)
        self.data, self.inputs = data, inputs
        self.parser_key = compute_parser_key(data, inputs)
        self._table_cache: LRUCache[str, Table] = LRUCache(
            max_cache_bytes, lambda table: min(max_cache_bytes, 1 + 2 * table.frame.estimated_size())
        )
        self._lock = threading.Lock()
        self.files_read: set[str] = set()
        self._tolerance = tolerance
        self._file_errors: dict[SourceFile, Refusal] = {}
        self.undated_rows: dict[str, list[UnreadableRows]] = {}  # by file identity; rejected before they had a day
        self.uncast_rows: dict[tuple[date, str], list[UnreadableRows]] = {}  # by day and file identity
        try:
            self._index_files(cached_statistics)
            self.unreadable_files = self._locate_unreadable_files()
        except FoldproofError:
            # An unreadable file is the likely cause of any error in the remaining files.
            if self._file_errors:
                raise self._file_errors[min(self._file_errors, key=files.index)] from None
            raise
        self.unreadable_days = {day for file in self.unreadable_files for day in file.days}

    def _index_files(self, cached_statistics: Mapping[str, FileStatistics]) -> None:
        """Collect the statistics, date order, days and headers of the files."""
        # Statistics do not say which rows are unreadable, so such a file is read again.
        cached_statistics = {
            identity: statistics
            for identity, statistics in cached_statistics.items()
            if identity in self.files and not statistics.unreadable_count
        }
        self.file_statistics = dict(cached_statistics)
        self._collect_statistics([identity for identity in self.files if identity not in cached_statistics], None)
        self.date_order = self._resolve_date_order()
        self._collect_statistics(self._find_stale_statistics(cached_statistics), self.date_order)
        self.file_statistics = {identity: self.file_statistics[identity] for identity in self.files}
        self.days: dict[date, list[str]] = {}
        for identity, statistics in sorted(self.file_statistics.items()):
            for day in statistics.days:
                self.days.setdefault(day, []).append(identity)
        self._require_few_undated_rows()
        if not self.days:
            message = "The source has headers but no rows."
            if any(statistics.undated_count for statistics in self.file_statistics.values()):
                raise create_refusal("source", message)
            raise EmptySourceError.from_message(message)
        self.headers: dict[str, str] = {}  # field -> its header in the newest file
        for statistics in sorted(self.file_statistics.values(), key=lambda statistics: statistics.days[-1:]):
            self.headers |= statistics.headers
        self._require_configured_columns()

    def read_table(self, identity: str) -> Table:
        """Return the rows of the file `identity` with their time columns, from the cache if possible."""
        with self._lock:
            table = self._table_cache.get(identity)
        if table is None:
            [parsed] = self._read_files([self.files[identity]])
            for rows in self.undated_rows.get(identity, ()):
                parsed = parsed.with_frame(parsed.frame.join(rows.table.frame, FILE_ROW, "anti", maintain_order="left"))
            table = self._cache_table(
                identity, add_time_columns(parsed, self.data, self.date_order, allow_undated=self._allow_undated)
            )
        return table

    def cast_rows(self, table: Table, identities: list[str], cast: Callable[[Table], pl.DataFrame]) -> pl.DataFrame:
        """Apply `cast` to `table`, the rows of the files `identities`, and move those that it rejects to `uncast_rows`.

        An error in a batch of several files is raised, so that `map_file_batches` retries them one by one.
        """
        if self._tolerance is None or len(identities) > 1:
            return cast(table)
        frame, rejected = read_valid_rows(table, cast)
        by_day: dict[tuple[date, str], list[UnreadableRows]] = {}
        for rows in rejected:
            for part in rows.table.frame.partition_by("day"):
                day_rows = UnreadableRows(rows.error, rows.table.with_frame(part))
                by_day.setdefault((part["day"][0], identities[0]), []).append(day_rows)
        with self._lock:
            self.uncast_rows |= by_day
        return frame

    def evict_tables(self, up_to: date = date.max) -> None:
        """Evict the cached tables of the files whose last day is at most `up_to`. They are read again on demand."""
        with self._lock:
            for identity in list(self._table_cache):
                if max(self.file_statistics[identity].days, default=up_to) <= up_to:
                    del self._table_cache[identity]

    def get_file_name(self, identity: str) -> str:
        """Return the name of the file `identity` for messages, or a placeholder if it was removed."""
        return self.files[identity].name if identity in self.files else "a file that was removed from the source"

    def store_file_records(self, objects: ObjectStore) -> list[SourceFileRecord]:
        """Store each file's statistics in `objects`, and return the files' manifest records."""
        return [
            SourceFileRecord(
                name=file.name,
                sha256=file.sha256,
                identity=identity,
                metadata_digest=file.metadata_digest,
                statistics_ref=objects.add_record(self.file_statistics[identity]),
            )
            for identity, file in self.files.items()
        ]

    def _read_files(self, files: Sequence[SourceFile]) -> list[Table]:
        self.files_read.update(file.identity for file in files)
        data, first_file = self.data, next(iter(self.files.values()))

        def create_header_validator(file: SourceFile) -> HeaderValidator:
            path_columns = parse_path_columns(file, data.time)
            return partial(
                require_header, file.name, data=data, path_columns=path_columns, is_first_file=file is first_file
            )

        text_inputs = [column.name for column in self.inputs if not column.is_numeric]
        tables = read_files(files, data, [*data.text_columns, *text_inputs], data.time, create_header_validator)
        return [join_time_parts(table, data.time, data.time_parts) for table in tables]

    def _cache_table(self, identity: str, table: Table) -> Table:
        with self._lock:
            self._table_cache[identity] = table
        return table

    def _collect_statistics(self, identities: list[str], date_order: DateOrder | None) -> None:
        def analyze_batch(files: Sequence[SourceFile]) -> list[FileStatistics | None]:
            if self._tolerance and len(files) == 1:
                return [self._analyze_readable_rows(files[0], date_order, self._tolerance)]
            results = [
                pair
                for group in group_by_schema(self._read_files(files))
                for pair in self._analyze_tables(group, date_order)
            ]
            for file, (timed_table, _) in zip(files, results, strict=True):
                self._cache_table(file.identity, timed_table)
            return [statistics for _, statistics in results]

        files = [self.files[identity] for identity in identities]
        for identity, statistics in zip(identities, list(map_file_batches(analyze_batch, files)), strict=True):
            if statistics:
                self.file_statistics[identity] = statistics
            else:
                del self.files[identity]
                self.file_statistics.pop(identity, None)

    def _analyze_readable_rows(
        self, file: SourceFile, date_order: DateOrder | None, tolerance: FaultTolerance
    ) -> FileStatistics | None:
        """Return the statistics of the readable rows of `file`, or None if it has too few of them."""
        self.undated_rows.pop(file.identity, None)
        try:
            [table] = self._read_files([file])
            max_invalid_count = min(tolerance.params.get_row_limit(table.frame.height), table.frame.height - 1)
            [(timed_table, statistics)], rejected = read_valid_rows(
                table, lambda rows: self._analyze_tables([rows], date_order), max_invalid_count
            )
        except Refusal as error:
            # A failure of access says nothing about the content, and a queried table has no file to deliver again.
            if file.suffix or error.findings[0].check == "source":
                raise
            self._file_errors[file] = error
            return None
        if rejected:
            self.undated_rows[file.identity] = rejected
        self._cache_table(file.identity, timed_table)
        return statistics.copy_with(unreadable_count=sum(rows.table.frame.height for rows in rejected))

    def _locate_unreadable_files(self) -> list[UnreadableFile]:
        """Infer the days of each unreadable file. Raise the error of one whose days are unknown."""
        if not (self._tolerance and self._file_errors):
            return []
        readable = {self.files[identity].name: statistics for identity, statistics in self.file_statistics.items()}
        located = []
        for file, error in self._file_errors.items():
            for name in (file.name, *file.duplicate_names):
                if not (days := infer_file_days(name, readable, self._tolerance)):
                    raise error
                findings = (replace(item, message=item.message.replace(file.name, name, 1)) for item in error.findings)
                renamed = Refusal(*findings).with_private_detail(error.private_detail)
                located.append(UnreadableFile(name, file.sha256, renamed, days))
        return sorted(located, key=lambda file: file.name)

    def _analyze_tables(
        self, tables: Sequence[Table], date_order: DateOrder | None
    ) -> list[tuple[Table, FileStatistics]]:
        """Return each of `tables` with its time columns and statistics. `date_order` is None until it is resolved."""
        combined, data = concat_tables(tables), self.data
        for field in _select_present_fields(combined, data.time, data.label, data.label_time, data.available_time):
            require_readable_values(combined, field)
        orders = find_date_orders(
            combined, _select_present_fields(combined, data.time, data.label_time, data.available_time), data
        )
        if orders and len(tables) > 1:
            # The valid date orders are determined per file.
            return [pair for table in tables for pair in self._analyze_tables([table], date_order)]
        order = date_order or (orders[0] if orders else None)
        combined = add_time_columns(combined, data, order, allow_undated=self._allow_undated)
        if self._tolerance:
            self._tolerance.validate_table(combined)
        results = list(
            zip(
                split_tables(combined, tables),
                compute_file_statistics(combined, tables, data, self.inputs, orders, order),
                strict=True,
            )
        )
        # While the date order is ambiguous, an apparent swap could come from the order that was assumed here.
        if date_order or len(orders or ()) < 2:
            for timed_table, statistics in results:
                require_unswapped_dates(timed_table, to_field_name(data.time), statistics.days)
        return results

    def _require_few_undated_rows(self) -> None:
        """Refuse a table in which dropping the rows without a time would remove too much of any one label."""
        identities = [identity for identity, statistics in self.file_statistics.items() if statistics.undated_count]
        total = sum(self.file_statistics[identity].undated_count for identity in identities)
        if not self._allow_undated or total <= limits.MAX_UNDATED_COUNT:
            return

        def read_undated_rows(identity: str) -> Table:
            [table] = self._read_files([self.files[identity]])
            times = read_times(table, to_field_name(self.data.time), self.data, self.date_order)
            return table.with_frame(table.frame.filter(times.is_null()))

        undated_counts = count_labels(map(read_undated_rows, identities), self.data)
        excessive = {label: count for label, count in undated_counts.items() if count > limits.MAX_UNDATED_COUNT}
        if not excessive:
            return
        dated_counts = count_labels(map(self.read_table, self.files), self.data)
        for label, count in sorted(excessive.items()):
            row_count = count + dated_counts[label]
            if count > limits.MAX_UNDATED_FRACTION * row_count:
                scope = "rows with one label" if self.data.label else "rows"
                raise create_refusal(
                    "time",
                    f"{self.get_file_name(identities[0])}, column {self.data.time!r}: the time is empty in "
                    f"{count:,} of {row_count:,} {scope}. At most {limits.MAX_UNDATED_COUNT} rows or "
                    f"{limits.MAX_UNDATED_FRACTION:.0%} are left out. Fill in the times, or filter out those rows.",
                    self.data.time,
                )

    def _find_stale_statistics(self, cached_statistics: Mapping[str, FileStatistics]) -> list[str]:
        """Return the files whose statistics must be recomputed now that the date order is resolved."""
        stale_identities = []
        for identity, statistics in sorted(self.file_statistics.items()):
            misread = statistics.date_orders and statistics.date_order != self.date_order
            # A new file with several valid orders has not been checked for swapped dates yet.
            unchecked = identity not in cached_statistics and len(statistics.date_orders or ()) > 1
            if misread or unchecked:
                stale_identities.append(identity)
        return stale_identities

    def _resolve_date_order(self) -> DateOrder | None:
        """Return the only date order that is valid for all files, or None if no file depends on one."""
        orders_by_file = {
            self.get_file_name(identity): statistics.date_orders
            for identity, statistics in self.file_statistics.items()
            if statistics.date_orders
        }
        if not orders_by_file:
            return None
        common = [order for order in DATE_ORDERS if all(order in orders for orders in orders_by_file.values())]
        if len(common) == 1:
            return common[0]
        if common:
            formats = " or ".join(f'"{_FORMATS[order]}"' for order in common)
            message = (
                f"The dates in {min(orders_by_file)} and the rest of the source can be read in more than one order. "
                f"Set `time_format` in {self.data.section_name} to their format, like {formats}, with any time of day."
            )
        else:
            file_by_order = {orders[0]: name for name, orders in orders_by_file.items() if len(orders) == 1}
            examples = " but ".join(f"{name} has {_FORMATS[order]}" for order, name in file_by_order.items())
            message = f"The files disagree on the order of day and month: {examples}. Save them in one format."
        raise create_refusal("time", message, self.data.time)

    def require_columns(self, setting: str, names: Iterable[str]) -> None:
        """Raise `UsageError` if the source lacks one of the columns `names`, which `setting` refers to."""
        for name in names:
            if to_field_name(name) not in self.headers:
                raise UsageError(
                    f"{setting}: the source has no column {name!r}. {suggest_name(name, self.headers.values())}"
                )

    def _require_configured_columns(self) -> None:
        data = self.data
        for column in self.inputs:
            self.require_columns(column.setting, [column.name])
        for role, name in data.roles.items():
            self.require_columns(f"{data.section_name} {role}", [name])
        self.require_columns(f"{data.section_name} features", data.features or ())
        self.require_columns(f"{data.section_name} exclude", data.exclude)
        self.require_columns(f"{data.section_name} categorical", data.categorical)


def _select_present_fields(table: Table, *names: str | None) -> list[str]:
    return [to_field_name(name) for name in names if name and to_field_name(name) in table.headers]
