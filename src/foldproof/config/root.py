"""The root config model, with cross-section validation and derived settings."""

import math
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    model_validator,
)

from foldproof.config.learners import apply_defaults, expand_variants, resolve_settings
from foldproof.config.sections import (
    SAMPLERS,
    ApprovalSettings,
    ArchiveSettings,
    ComputeSettings,
    CostSettings,
    DataSettings,
    DecisionSettings,
    EvaluationSettings,
    ExpectationSettings,
    GuardSettings,
    HistorySettings,
    ImbalanceSettings,
    InputColumn,
    LabelSource,
    LabelTableSettings,
    OpenLineageSettings,
    ReportSettings,
    ScheduleSettings,
    Section,
    ServingSettings,
    SplitSettings,
    TableLocation,
)
from foldproof.config.types import S3_SCHEME, load_zone, normalize_column_name
from foldproof.exceptions import UsageError

_MAX_CANDIDATES = 200


class Config(Section):
    """The validated contents of a config file. docs/config.md describes each setting."""

    name: Annotated[str, Field(pattern=r"^\w[\w .-]{0,79}$")]
    promotion: Literal["auto", "manual"] = "auto"
    data: DataSettings
    labels: LabelSource | None = None
    # Omitted from dumps unless it is set, so that settings without it keep the digest that format 2 recorded.
    decisions: Annotated[DecisionSettings | None, Field(exclude_if=lambda section: section is None)] = None
    history: HistorySettings | None = None
    split: SplitSettings = SplitSettings()
    imbalance: ImbalanceSettings = ImbalanceSettings()
    model: Annotated[dict[str, Any], AfterValidator(apply_defaults)] = apply_defaults({})
    evaluation: EvaluationSettings = EvaluationSettings()
    costs: CostSettings | None = None
    expectations: ExpectationSettings = ExpectationSettings()
    guards: GuardSettings = GuardSettings()
    approval: ApprovalSettings | None = None
    archive: ArchiveSettings = ArchiveSettings()
    compute: ComputeSettings = ComputeSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    serving: ServingSettings = ServingSettings()
    report: ReportSettings = ReportSettings()
    openlineage: OpenLineageSettings = OpenLineageSettings()

    _directory: Path = PrivateAttr(default_factory=Path.cwd)

    @model_validator(mode="after")
    def _validate_label_source(self) -> Self:
        data = self.data
        if self.labels is None and data.label is None:
            raise ValueError("[data] label is missing. Name the column to predict, or a label source in [labels].")
        if self.labels:
            if data.label or data.label_time:
                raise ValueError("With [labels], [data] takes no `label` or `label_time`. Exclude any such column.")
            if data.id is None:
                raise ValueError("[labels] identifies rows by their id, so [data] needs `id`.")
            if self.labels.label is None and (data.positive or data.negative or data.unresolved):
                raise ValueError("`positive`, `negative` and `unresolved` need a `label` in [labels].")
            column_names = [self.labels.id or data.id, self.labels.time, self.labels.label or ""]
            if len(set(map(normalize_column_name, column_names))) < len(column_names):
                raise ValueError("[labels] needs different columns for `id`, `time` and `label`.")
        return self

    @model_validator(mode="after")
    def _validate_decisions(self) -> Self:
        if decisions := self.decisions:
            if self.data.id is None:
                raise ValueError("[decisions] identifies rows by their id, so [data] needs `id`.")
            column_names = [decisions.id or self.data.id, decisions.action, decisions.propensity or ""]
            if len(set(map(normalize_column_name, column_names))) < len(column_names):
                raise ValueError("[decisions] needs different columns for `id`, `action` and `propensity`.")
        return self

    @model_validator(mode="after")
    def _validate_section_dependencies(self) -> Self:
        if (self.evaluation.skip_known or self.evaluation.per == "entity") and not self.data.entity:
            raise ValueError("[evaluation] refers to entities, so [data] needs `entity`.")
        if self.costs and not (self.costs.hit or self.costs.miss):
            raise ValueError("[costs] needs `hit` or `miss`, or no alert would be worth raising.")
        role_columns = set(map(normalize_column_name, self.data.roles.values()))
        if conflicts := role_columns.intersection(map(normalize_column_name, self.cost_columns)):
            raise ValueError(f"[costs] cannot use {min(conflicts)!r}, which has another role in [data].")
        return self

    @model_validator(mode="after")
    def _validate_history_columns(self) -> Self:
        if self.history is None:
            return self
        roles = {normalize_column_name(name): role for role, name in self.data.roles.items()}
        for name in self.history.key_columns:
            if (role := roles.get(normalize_column_name(name), "entity")) != "entity":
                raise ValueError(f"[history] by: {name!r} is the {role}, so it cannot be a key.")
        for name in self.history.of:
            if normalize_column_name(name) in roles:
                raise ValueError(
                    f"[history] of: {name!r} is the {roles[normalize_column_name(name)]}, so it cannot be aggregated."
                )
            if normalize_column_name(name) in map(normalize_column_name, self.data.categorical):
                raise ValueError(f"[history] of: {name!r} is listed under `categorical`, so it cannot be aggregated.")
        return self

    @model_validator(mode="after")
    def _validate_segment_columns(self) -> Self:
        roles = {
            normalize_column_name(name): "a key of [history]"
            for name in (self.history.key_columns if self.history else ())
        }
        roles |= {normalize_column_name(name): "a part of the time" for name in self.data.time_parts}
        roles |= {normalize_column_name(name): f"the {role}" for role, name in self.data.roles.items()}
        for name in self.evaluation.segments:
            if role := roles.get(normalize_column_name(name)):
                raise ValueError(
                    f"[evaluation] segments: {name!r} is {role}, so it cannot be a segment. Segment values "
                    "appear on a signed page, which cannot be erased. Name a column like a country or a channel."
                )
        return self

    @model_validator(mode="after")
    def _validate_candidate_count(self) -> Self:
        count_per_sampler = len(self.imbalance.ratio) * len(self.imbalance.k_neighbors)
        imbalance_count = sum(
            count_per_sampler if strategy in SAMPLERS else 1 for strategy in self.imbalance.strategies
        )
        model_count = math.prod(len(values) for values in self.model.values() if isinstance(values, list))
        if (count := imbalance_count * model_count) > _MAX_CANDIDATES:
            raise ValueError(
                f"The lists in [imbalance] and [model] make {count:,} candidates; the limit is {_MAX_CANDIDATES}."
            )
        return self

    @model_validator(mode="after")
    def _validate_distributed_fit(self) -> Self:
        if not self.compute.distribute_fit:
            return self
        if not self.compute.dask:
            raise ValueError('[compute] distribute_fit needs a cluster: set dask = "tcp://host:8786" or "local".')
        fits = [resolve_settings(self.model, variant, 0) for variant in expand_variants(self.model)]
        if any(fit["learner"] != "xgboost" or fit.get("device", "cpu") != "cpu" for fit in fits):
            raise ValueError("[compute] distribute_fit supports XGBoost on CPUs only. Remove `learner` and `device`.")
        if "smote_tomek" in self.imbalance.strategies:
            raise ValueError(
                "[compute] distribute_fit is incompatible with smote_tomek, which needs the whole window in one "
                "process. Use smote_under instead."
            )
        return self

    @property
    def label_settings(self) -> DataSettings:
        """The settings of the table that holds the labels: [data] itself, or [labels] converted to the same type."""
        label_source = self.labels
        if label_source is None:
            return self.data
        location = label_source.model_dump(include={"sheet", *TableLocation.model_fields})
        inherited_keys = {"encoding", "decimal", "time_format", "time_unit", "time_origin"}
        parsing_options = label_source.model_dump(include=inherited_keys, exclude_none=True)
        settings = LabelTableSettings.model_construct(**dict(self.data))
        return settings.copy_with(**location, **parsing_options).copy_with(
            id=label_source.id or self.data.id,
            label=label_source.label,
            label_time=label_source.time,
            entity=None,
            available_time=None,
            weight=None,
            features=(),
            exclude=(),
            categorical=(),
        )

    @property
    def negative_after(self) -> int | None:
        """The number of days after which a row without a label source entry is a negative, or None if it never is."""
        return self.data.label_delay if self.labels and self.labels.absent_is_negative else None

    @property
    def cost_columns(self) -> list[str]:
        """The columns that [costs] names."""
        return [name for _, name in self.costs or () if isinstance(name, str)]

    @property
    def inputs(self) -> list[InputColumn]:
        """The columns that [costs], [history] and [evaluation] need, whether or not they are features."""
        inputs = [InputColumn(name, True, "[costs]") for name in self.cost_columns]
        if self.history:
            entity = normalize_column_name(self.data.entity or "")
            keys = [name for name in self.history.key_columns if normalize_column_name(name) != entity]
            inputs += [InputColumn(name, False, "[history] by") for name in keys]
            inputs += [InputColumn(name, True, "[history] of") for name in self.history.of]
        input_names = {normalize_column_name(column.name) for column in inputs}
        extra_segments = [
            name
            for name in self.evaluation.segments
            if normalize_column_name(name) not in input_names and not self._is_feature(name)
        ]
        return [*inputs, *(InputColumn(name, False, "[evaluation] segments") for name in extra_segments)]

    def _is_feature(self, name: str) -> bool:
        """Return whether `features` and `exclude` select the column `name` as a feature."""
        if self.data.features is not None:
            return normalize_column_name(name) in map(normalize_column_name, self.data.features)
        return normalize_column_name(name) not in map(normalize_column_name, self.data.exclude)

    @property
    def non_feature_inputs(self) -> list[str]:
        """The input columns that no model sees. Costs and keys are features only if `features` lists them."""
        listed, excluded = self.data.features, set(map(normalize_column_name, self.data.exclude))

        def is_feature(column: InputColumn) -> bool:
            if listed is not None:
                return normalize_column_name(column.name) in map(normalize_column_name, listed)
            return column.setting == "[history] of" and normalize_column_name(column.name) not in excluded

        return [column.name for column in self.inputs if not is_feature(column)]

    @property
    def lookback_days(self) -> int:
        """The number of preceding days that a row's history features can depend on, or 0 without [history]."""
        return self.history.get_lookback_days(self.data.label_delay) if self.history else 0

    def resolve_path(self, setting: str) -> Path:
        """Resolve the path `setting` relative to the config file. Raise `UsageError` if it is a URL."""
        if "://" in setting:
            raise UsageError("Only `source` and the archive's `path` take a URL. Keep keys, suites and events on disk.")
        return self._directory / Path(setting).expanduser()

    @property
    def archive_location(self) -> str:
        """The archive's S3 URL or absolute path."""
        path = self.archive.path
        return path.rstrip("/") if path.startswith(S3_SCHEME) else str(self.resolve_path(path).resolve())

    def get_scheduled_as_of(self, scheduled: datetime) -> date:
        """Return the as-of date of a run that is due at `scheduled`: the last complete day in `timezone`."""
        return scheduled.astimezone(load_zone(self.data.timezone)).date() - timedelta(1)

    def dump_settings(self) -> dict[str, Any]:
        """Return the settings that affect a run's result. Locations are omitted too, since they may be private."""
        operational_sections = ("promotion", "expectations", "approval", "archive", "schedule", "report", "openlineage")
        excluded: dict[str, Any] = dict.fromkeys((*operational_sections, "serving"), True)
        location_keys = {"source", "table", "query"}
        excluded |= {"data": {*location_keys, "max_age", "vanished"}, "labels": location_keys, "compute": {"dask"}}
        excluded["decisions"] = location_keys
        return self.model_dump(mode="json", exclude=excluded)
