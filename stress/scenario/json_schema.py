"""A JSON Schema of what a file may say, for editors.

pydantic describes a value as it is once validators have read it. People write `3s`, `130k`, `Zipf`
and `model: kimi-k2`, so each validator's other forms are added here.
"""

import re
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from stress.backends.registry import CLASS_PATTERN, backend_names, usable_backends
from stress.scenario.presets import NO_PRESET, PRESETS

Schema = dict[str, Any]

_NUMBER = r"[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_BOUNDS["multiple_of"] = "multipleOf"
_TEXT: Schema = {"type": ["string", "number", "boolean"]}
_FILE: Schema = {"type": "string", "description": "A file, named from the scenario's folder"}


def json_schema(section: type[BaseModel]) -> Schema:
    schema = section.model_json_schema(schema_generator=_AsWritten)
    schema["allOf"] = _backend_options(schema["$defs"])
    return {"$schema": _AsWritten.schema_dialect, **_with_bounds(schema)}


def _with_bounds(node: Any) -> Any:
    """pydantic leaves a bound that is put on top of a validator under its own name."""
    if isinstance(node, list):
        return [_with_bounds(item) for item in node]
    if not isinstance(node, dict):
        return node
    bounds = [key for key in _BOUNDS if isinstance(node.get(key), int | float)]
    rest = {key: _with_bounds(value) for key, value in node.items() if key not in bounds}
    return rest | {_BOUNDS[key]: node[key] for key in bounds}


def _any_case(words: list[str]) -> Schema:
    """The first is what an editor completes from."""
    spelled = (re.sub("[a-z]", lambda c: f"[{c[0]}{c[0].upper()}]", word) for word in words)
    pattern = "|".join(spelled).replace(".", r"\.")
    return {"anyOf": [{"enum": words}, {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}]}


def _with_unit(units: str) -> Callable[[Schema], Schema]:
    """Bounds hold for numbers alone, so those of `130k` are left to `check`."""
    pattern = rf"^\s*{_NUMBER}\s*{units}\s*$"
    return lambda inner: {**inner, "type": [inner["type"], "string"], "pattern": pattern}


def _or(*others: Schema) -> Callable[[Schema], Schema]:
    return lambda inner: {"anyOf": [inner, *others]}


def _kind_alone(union: Schema) -> Schema:
    """`zipf` is short for `{kind: zipf}`."""
    kinds = list(union.get("discriminator", {}).get("mapping", ()))
    return {"anyOf": [*union.get("oneOf", [union]), *_any_case(kinds)["anyOf"]]}


_COUNT = _with_unit("[kKmM]?")({"type": "integer"})
# By the name of the function that reads the value.
_VALIDATORS: dict[str, Callable[[Schema], Schema]] = {
    "parse_count": _with_unit("[kKmM]?"),
    "parse_bytes": _with_unit("([kKmMgG][iI]?)?[bB]?"),
    "parse_fraction": _with_unit("%?"),
    "parse_seconds": _with_unit("([uUµmMsShHdD][a-zA-Z]*)?"),
    "parse_rate": _with_unit("[a-zA-Z/]+"),
    "_bound": lambda _: _with_unit("[a-zA-Zµ%]*")({"type": "number", "minimum": 0}),
    "convert": lambda _: {"anyOf": [_COUNT, {"type": "array", "items": _COUNT}]},
    "backend_name": lambda _: _or({"type": "string", "pattern": f"^{CLASS_PATTERN}$"})(
        _any_case(backend_names())
    ),
    "_fold_kind": _kind_alone,
    "_from_number": _or(_COUNT),
    "_from_json": _or(_FILE),
    "_text": lambda inner: {**inner, **_TEXT},
    "_commands": _or({"type": "string"}),
    "_listed": lambda inner: {"anyOf": [inner, inner["items"]]},
    "_words": lambda inner: {**inner, "items": _TEXT},
}
# The key that a section's short form stands for.
_SHORT_FORMS = {"Model": "preset", "Scheduler": "preset", "ExpectedCulprit": "kind"}
_SHORT_FORMS |= {"Axis": "values", "FaultDraw": "weight"}
# Keys that are read before pydantic sees them.
_KEYS: dict[str, Callable[[Schema], Schema]] = {
    "name": lambda inner: {**inner, **_TEXT},
    "description": lambda _: dict(_TEXT),
    "env": lambda inner: {**inner, "additionalProperties": _or({"type": "null"})(_TEXT)},
    "trace": _or(_FILE),
    "loads": _or(_FILE),
}


class _AsWritten(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Schema:
        inner = super().function_before_schema(schema)
        widen = _VALIDATORS.get(schema["function"]["function"].__name__)
        return widen(inner) if widen else inner

    def literal_schema(self, schema: Any) -> Schema:
        words = schema["expected"]
        is_text = all(isinstance(word, str) for word in words)
        return _any_case(list(words)) if is_text else super().literal_schema(schema)

    def enum_schema(self, schema: Any) -> Schema:
        return _any_case([member.value for member in schema["members"]])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        section, name = super().model_schema(schema), schema["cls"].__name__
        keys = section["properties"]
        if name == "Model":
            config = {**_FILE, "pattern": r"(\.json|/)$"}
            keys["preset"] = _or(config)(_any_case(list(PRESETS)))
            section["required"] = [key for key in section["required"] if key not in NO_PRESET]
        for key, value in keys.items():
            keys[key] = _as_written(key, value, required=key in section.get("required", ()))
        if name in _SHORT_FORMS:
            return {"anyOf": [section, keys[_SHORT_FORMS[name]]]}
        return section


def _as_written(key: str, value: Schema, required: bool) -> Schema:
    notes: Schema = {note: value.pop(note) for note in ("default", "description") if note in value}
    value = _KEYS[key](value) if key in _KEYS else value
    # A key with no value is a key left out.
    forms = _flat([value] if required else [value, {"type": "null"}])
    return {**notes, **(forms[0] if len(forms) == 1 else {"anyOf": forms})}


def _flat(forms: list[Schema]) -> list[Schema]:
    flat: list[Schema] = []
    for form in forms:
        inner = _flat(form["anyOf"]) if form.keys() == {"anyOf"} else [form]
        flat += [one for one in inner if one not in flat]
    return flat


def _backend_options(definitions: Schema) -> list[Schema]:
    """Which keys `backend_options` has follows from `backend`."""
    rules = []
    for name, backend in usable_backends().items():
        options = backend.options.model_json_schema(schema_generator=_AsWritten)
        definitions |= options.pop("$defs", {})
        rules.append(
            {
                "if": {"properties": {"backend": _any_case([name])}, "required": ["backend"]},
                "then": {"properties": {"backend_options": _or({"type": "null"})(options)}},
            }
        )
    return rules
