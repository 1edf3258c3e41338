"""JSON Schemas of the files that Weighbridge defines, generated from the models that read them."""

from collections.abc import Callable
from difflib import get_close_matches

from pydantic import TypeAdapter

from weighbridge.formats.turboquant.json_schemas import SCHEMAS as SIDECAR_SCHEMAS
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.reports.model import Report
from weighbridge.storage.output.provenance import Provenance
from weighbridge.storage.text import json_bytes
from weighbridge.verifiers.gate.policy import Policy

_DIALECT = "https://json-schema.org/draft/2020-12/schema"


def _versioned(schema: Json) -> Json:
    return schema | {"required": ["schema_version", *schema["required"]]}


def _report_schema() -> Json:
    """pydantic moves a model that holds itself into `$defs`. Readers look for its properties at the top."""
    definitions = Report.model_json_schema()["$defs"]
    report = definitions.pop("Report")
    report["properties"]["members"]["items"] = {"$ref": "#"}
    return _versioned({"$defs": definitions, **report})


SCHEMAS: dict[str, Callable[[], Json]] = {
    "report": _report_schema,
    "policy": Policy.model_json_schema,
    "provenance": lambda: _versioned(TypeAdapter(Provenance).json_schema()),
    **SIDECAR_SCHEMAS,
}


def schema_text(name: str) -> str:
    key = name.strip().lower().removesuffix(".json").removesuffix(".schema")
    if key not in SCHEMAS:
        hint = "".join(f" Did you mean {guess}?" for guess in get_close_matches(key, SCHEMAS, n=1))
        raise WeighbridgeError(f"{name!r} is not a schema.{hint} The schemas are: {', '.join(SCHEMAS)}.")
    return json_bytes({"$schema": _DIALECT} | SCHEMAS[key]()).decode()
