"""The OpenAPI document of the HTTP API, with the columns of the served models."""

from collections.abc import Iterable, Mapping
from typing import Any

from foldproof.archive.reader import Archive
from foldproof.serving.models import ServingModels
from foldproof.serving.predictor import Predictor
from foldproof.serving.results import MAX_REASONS
from foldproof.sources.statistics import FileStatistics
from foldproof.sources.tables import to_field_name

Schema = dict[str, Any]

_STRING, _NUMBER, _BOOLEAN = ({"type": name} for name in ("string", "number", "boolean"))
_STRING_ARRAY = {"type": "array", "items": _STRING}
_DIAGNOSTICS = {
    "reasons": "With `reasons`, the features that raised the score most",
    "unseen": "Columns with a category that the model did not learn",
    "gaps": "Columns whose missing value was imputed",
    "unusual": "Columns whose value is out of distribution",
    "notes": "Warnings about the history",
}
_ACCESS_ERRORS = {
    "401": "The token is missing or wrong",
    "403": "There is no token, and the caller may be a web page",
}
_SCORING_ERRORS = {
    "400": "The body is not a JSON object or list, or a query parameter is invalid",
    "409": "The history is too old for a row",
    "413": "The request is too large",
    "422": "A row lacks a column, or has a value that cannot be read",
    "500": "Scoring failed for another reason",
}
_RETRY_AFTER = {"Retry-After": {"description": "Seconds until a retry may succeed", "schema": {"type": "integer"}}}


def build_openapi_document(archive: Archive, models: ServingModels, secured: bool) -> Schema:
    """Build the OpenAPI document for the columns of `models`, with bearer authentication if `secured`."""
    manifest = models.main.manifest
    row = _build_row_schema(archive, models)
    error = _build_object_schema({"error": _STRING, "columns": _STRING_ARRAY}, ["error"])
    schemas = {"Row": row, "Result": _build_result_schema(models, row["properties"]), "Error": error}
    return {
        "openapi": "3.1.0",
        "info": {"title": manifest.name, "version": manifest.version},
        "paths": _build_paths([{"token": []}] if secured else []),
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _build_paths(security: list[Schema]) -> Schema:
    access_errors = _build_error_responses(_ACCESS_ERRORS)
    unavailable = _build_response("The model is loading, or the online store is unavailable", _get_reference("Error"))
    score = {
        "operationId": "score",
        "summary": "Score one row, or a list of rows",
        "security": security,
        "parameters": [
            {"name": "reasons", "in": "query", "schema": {"type": "integer", "minimum": 0, "maximum": MAX_REASONS}},
            {"name": "dry_run", "in": "query", "description": "Store nothing", "schema": _BOOLEAN},
        ],
        "requestBody": {"required": True, "content": {"application/json": {"schema": _build_one_or_many("Row")}}},
        "responses": {
            "200": _build_response("A result for each row", _build_one_or_many("Result")),
            **access_errors,
            **_build_error_responses(_SCORING_ERRORS),
            "503": unavailable | {"headers": _RETRY_AFTER},
        },
    }
    metrics = {
        "operationId": "getMetrics",
        "summary": "Get the metrics in Prometheus's text format",
        "security": security,
        "responses": {"200": _build_response("The metrics of all workers", _STRING, "text/plain"), **access_errors},
    }
    health = {
        "operationId": "getHealth",
        "summary": "Get the status and the served version",
        "responses": {
            "200": _build_status_response("The model is loaded", ["ok", "behind", "unavailable"]),
            "503": _build_status_response("The model is loading", ["loading"]) | {"headers": _RETRY_AFTER},
        },
    }
    ready = {
        "operationId": "getReadiness",
        "summary": "Check whether rows can be scored",
        "responses": {
            "200": _build_status_response("Rows can be scored", ["ready"]),
            "503": _build_status_response("`reason` says why not", ["loading", "unavailable"])
            | {"headers": _RETRY_AFTER},
        },
    }
    return {
        "/score": {"post": score},
        "/ready": {"get": ready},
        "/health": {"get": health},
        "/metrics": {"get": metrics},
    }


def _build_row_schema(archive: Archive, models: ServingModels) -> Schema:
    """Build the schema of a row, which has the columns of the main and the shadow model."""
    properties: Schema = {name: {"type": ["string", "number", "null"]} for name in models.identifier_columns}
    required: list[str] = []
    for predictor in reversed(models.predictors):
        properties |= _build_column_schemas(archive, predictor)
        required += predictor.columns
    return _build_object_schema(properties, dict.fromkeys(required))


def _build_column_schemas(archive: Archive, predictor: Predictor) -> Schema:
    data = predictor.manifest.data_settings
    kinds = {column.field: column.kind for column in predictor.manifest.columns}
    value_classes = _read_value_classes(archive, predictor, kinds.keys() & map(to_field_name, predictor.columns))
    schemas = {}
    for name in predictor.columns:
        field = to_field_name(name)
        schemas[name] = {"type": [*_list_json_types(kinds.get(field), value_classes.get(field, set())), "null"]}
    if predictor.needs_history:
        # A number is a Unix time, or a part of a time.
        schemas |= {name: {"type": ["string", "number"]} for name in data.time_columns if name in schemas}
        if data.available_time:
            schemas[data.available_time] = {"type": ["string", "number", "null"]}
    return schemas


def _list_json_types(kind: str | None, value_classes: set[str]) -> list[str]:
    """List the JSON types of a column of `kind` whose source values have `value_classes`."""
    if value_classes == {"flags"}:
        return ["boolean"]
    types = ["number"] if kind == "number" else ["string"]
    if kind != "number" and (not value_classes or "numbers" in value_classes):
        types.append("number")
    return [*types, "boolean"] if "flags" in value_classes else types


def _read_value_classes(archive: Archive, predictor: Predictor, fields: set[str]) -> dict[str, set[str]]:
    """Return the value classes of each of `fields` in the last source file in which it has values.

    A model stores booleans as numbers, so only the source's statistics distinguish them from 0 and 1.
    """
    value_classes: dict[str, set[str]] = {}
    for source in reversed(predictor.manifest.sources):
        if fields <= value_classes.keys():
            break
        if archive.objects.can_read(source.statistics_ref):
            counts = archive.objects.read_record(source.statistics_ref, FileStatistics).value_counts
            value_classes = {field: set(counts[field]) for field in fields if counts.get(field)} | value_classes
    return value_classes


def _build_result_schema(models: ServingModels, row_properties: Schema) -> Schema:
    outputs = _build_output_schemas(models.main)
    if models.shadow:
        outputs |= {f"shadow_{name}": schema for name, schema in _build_output_schemas(models.shadow).items()}
    identifiers = {name: row_properties[name] for name in models.identifier_columns}
    diagnostics = {name: _STRING_ARRAY | {"description": text} for name, text in _DIAGNOSTICS.items()}
    # A retry gets its stored response, which may come from a version with other classes or no shadow.
    return _build_object_schema(identifiers | outputs | diagnostics, ["score", "alert", "version"])


def _build_output_schemas(predictor: Predictor) -> Schema:
    schemas = {"score": _NUMBER, "alert": _BOOLEAN, "version": _STRING}
    if (classes := predictor.manifest.classes).is_multiclass:
        schemas |= {f"score_{name}": _NUMBER for name in classes.names}
        schemas |= {f"alert_{name}": _BOOLEAN for name in classes.names[1:]}
    return schemas


def _build_object_schema(properties: Mapping[str, Any], required: Iterable[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _get_reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _build_one_or_many(name: str) -> Schema:
    return {"oneOf": [_get_reference(name), {"type": "array", "items": _get_reference(name)}]}


def _build_response(description: str, schema: Schema, media_type: str = "application/json") -> Schema:
    return {"description": description, "content": {media_type: {"schema": schema}}}


def _build_error_responses(descriptions: Mapping[str, str]) -> Schema:
    return {status: _build_response(text, _get_reference("Error")) for status, text in descriptions.items()}


def _build_status_response(description: str, statuses: list[str]) -> Schema:
    properties = {"status": {"enum": statuses}, "version": _STRING, "reason": _STRING}
    return _build_response(description, _build_object_schema(properties, ["status"]))
