"""The pipeline file's JSON Schema, for editors. It is made from the reader's own classes, signatures and rules.

It accepts every file that the reader does. It cannot know a table's columns, or which parameters go together.
"""

import inspect
import json
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from dmlx import names, stats
from dmlx.metrics.catalogue import METRICS
from dmlx.pipeline.estimators import SPLITTERS
from dmlx.pipeline.schema import PipelineSpec
from dmlx.rules import Rule
from dmlx.sampling.folds import MAX_FOLDS

Schema = dict[str, Any]

_INDENTED_LEVELS = 4  # deeper levels are not broken into lines, so each parameter takes one line


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


# The parameters that hold a mapping with a `type`.
_OPTIONAL_MODEL = {"anyOf": [_ref("Model"), {"type": "null"}]}
_NESTED: dict[str, Schema] = {
    "estimator": _OPTIONAL_MODEL,
    "regressor": _OPTIONAL_MODEL,
    "final_estimator": _OPTIONAL_MODEL,
    "estimators": {"type": ["object", "array"], "additionalProperties": {"anyOf": [_ref("Model"), {"const": "drop"}]}},
    "cv": {"anyOf": [_ref("Folds"), {"type": "null"}]},
}


def json_schema() -> Schema:
    """Return the schema: that of the file's sections, and a definition for each estimator, splitter and statistic."""
    schema = PipelineSpec.model_json_schema()
    sections = schema.pop("$defs")
    sections["Evaluate"]["properties"]["cv"] |= _ref("Folds")
    # Rankers and recommenders have further metrics, such as ndcg@10.
    sections["Evaluate"]["properties"]["metrics"]["examples"] = [[name] for name in METRICS]
    common = sections["BootstrapEntry"]["properties"]
    sections |= {
        "Model": _one_of("type", list(names.ESTIMATORS)),
        "Splitter": _one_of("type", SPLITTERS),
        "Folds": {"anyOf": [{"type": "integer", "minimum": 2, "maximum": MAX_FOLDS}, _ref("Splitter")]},
        "BootstrapEntry": _one_of("statistic", stats.__all__)
        | {"properties": common | {"statistic": {"enum": stats.__all__}}},
    }
    steps = {"type": ["array", "null"], "items": _ref("Model"), "description": "Transformers that run first."}
    sections |= {name: _call_of(names.resolve(name), {"type": {}, "steps": steps}) for name in names.ESTIMATORS}
    sections |= {name: _call_of(names.resolve(name), {"type": {}}) for name in SPLITTERS}
    sections |= {name: _call_of(getattr(stats, name), dict.fromkeys(common, True)) for name in stats.__all__}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "dmlx pipeline",
        "$defs": sections,
    }


def _one_of(key: str, kinds: list[str]) -> Schema:
    """Return the schema of a mapping whose `key` names one of `kinds`.

    It uses conditions and not alternatives, so that an editor marks the wrong parameter and not the whole mapping.
    """
    cases = [{"if": {"properties": {key: {"const": kind}}, "required": [key]}, "then": _ref(kind)} for kind in kinds]
    return {"type": "object", "required": [key], "properties": {key: {"enum": kinds}}, "allOf": cases}


def _call_of(function: Callable[..., Any], others: Schema) -> Schema:
    """Return the schema of a mapping that holds the parameters of `function` and the keys in `others`."""
    rules = getattr(function, "_rules", {})
    parameters = inspect.signature(function).parameters
    properties = {name: _parameter(parameter, rules.get(name)) for name, parameter in parameters.items()}
    summary = " ".join((function.__doc__ or "").partition("\n\n")[0].split())
    description = {"description": summary} if summary else {}
    return description | {"properties": others | properties, "additionalProperties": False}


def _parameter(parameter: inspect.Parameter, rule: Rule | None) -> Schema:
    if parameter.name in _NESTED:
        schema = dict(_NESTED[parameter.name])
        if parameter.name == "cv" and rule is not None:  # some models also take a fraction, or "prefit"
            others = [option for option in rule.schemas if option.get("type") == "number" or "enum" in option]
            schema["anyOf"] = [*schema["anyOf"], *others]
    elif rule is None:
        schema = TypeAdapter(parameter.annotation).json_schema()
    else:
        schema = dict(rule.schemas[0]) if len(rule.schemas) == 1 else {"anyOf": list(rule.schemas)}
    if rule:
        schema["description"] = rule.words.replace("None", "null")
    # The default of random_state is the file's seed, not the signature's.
    has_default = parameter.default is not parameter.empty and parameter.name != "random_state"
    return schema | ({"default": parameter.default} if has_default else {})


def schema_text() -> str:
    """Return the schema as ``dmlx schema`` prints it."""
    return _indented(json_schema(), 0) + "\n"


def _indented(value: Any, level: int) -> str:
    is_nested = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))
    if level == _INDENTED_LEVELS or not is_nested or not value:
        return json.dumps(value)
    if isinstance(value, dict):
        ends = "{}"
        items = [f"{json.dumps(key)}: {_indented(item, level + 1)}" for key, item in value.items()]
    else:
        ends = "[]"
        items = [_indented(item, level + 1) for item in value]
    margin = "\n" + "  " * level
    return ends[0] + ",".join(f"{margin}  {item}" for item in items) + margin + ends[1]
