"""Turns pydantic's errors into messages with a place, a field and the nearest valid name."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from stress.errors import suggest
from stress.fields.problems import FieldError, Nested, Path

_PLAIN = {
    "missing": "is required",
    "model_type": "expected a mapping of keys to values",
    "model_attributes_type": "expected a mapping of keys to values",
    "dict_type": "expected a mapping of keys to values",
    "list_type": "expected a list",
    "string_type": "expected text",
    "bool_type": "expected true or false",
    "bool_parsing": "expected true or false",
}


def explain(section: type[BaseModel], error: ValidationError) -> Iterator[tuple[Path, str]]:
    """Each problem's path and message."""
    for detail in error.errors():
        path, owner = _resolve(section, detail["loc"])
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, Nested):
            for inner, message in explain(cause.section, cause.error):
                yield (*path, *cause.path, *inner), message
        elif isinstance(cause, FieldError):
            yield (*path, *cause.path), str(cause)
        elif detail["type"].startswith("union_tag"):
            yield (*path, "kind"), _message(detail, path, owner)
        else:
            yield path, str(cause) if cause else _message(detail, path, owner)


def _message(detail: Mapping[str, Any], path: Path, owner: type[BaseModel]) -> str:
    kind, context, value = detail["type"], detail.get("ctx", {}), detail["input"]
    if kind == "extra_forbidden":
        return f"unknown key. {suggest(str(path[-1]), owner.model_fields)}"
    if kind == "union_tag_not_found":
        return "is required"
    if kind in ("union_tag_invalid", "literal_error", "enum"):
        valid = re.findall(r"'([^']*)'", context.get("expected_tags") or context["expected"])
        word = str(context.get("tag", value))[:60]
        if valid:
            return f"{word!r} is not valid. {suggest(word, valid)}"
    if kind == "missing":
        return _PLAIN[kind]
    text = _PLAIN.get(kind) or re.sub("^(Input|Value|String|List) should", "must", detail["msg"])
    return f"{text}, got {value!r:.60}"


def _resolve(section: type[BaseModel], location: Path) -> tuple[Path, type[BaseModel]]:
    """The path without pydantic's union tags, and the section that holds its last key."""
    path: list[str | int] = []
    owner, candidates = section, [section]
    for part in location:
        if isinstance(part, str) and len(candidates) > 1:
            candidates = [model for model in candidates if part in _tags(model)]
            continue
        path.append(part)
        if isinstance(part, str) and candidates:
            owner = candidates[0]
            field = owner.model_fields.get(part)
            candidates = list(_sections(field.annotation)) if field else []
    return tuple(path), owner


def _tags(model: type[BaseModel]) -> tuple[Any, ...]:
    return get_args(model.model_fields["kind"].annotation)


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    arguments = get_args(annotation)
    if not arguments and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in arguments:
        yield from _sections(argument)
