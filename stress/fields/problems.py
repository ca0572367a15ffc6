"""How a validator points at the field that is wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from stress.fields.units import fold_case

Path = tuple[str | int, ...]


class FieldError(ValueError):
    """A problem at `path`, counted from the section whose validator raises it."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


class Nested(FieldError):
    """The problems of a section at `path` whose schema depends on another field."""

    def __init__(self, path: Path, section: type[BaseModel], error: ValidationError) -> None:
        super().__init__(path, str(error))
        self.section = section
        self.error = error


@contextlib.contextmanager
def inside(*path: str | int) -> Iterator[None]:
    """Puts `path` before the path of a `FieldError` that the block raises."""
    try:
        yield
    except FieldError as error:
        error.path = (*path, *error.path)
        raise


def require_below(path: Path, value: int, count: int, noun: str) -> None:
    if value >= count:
        raise FieldError(path, f"there is no {noun} {value}: {noun}s count from 0 to {count - 1}")


def _fold_kind(value: Any) -> Any:
    """`zipf` is short for `{kind: zipf}`, and kinds are accepted in any letter case."""
    if isinstance(value, str):
        value = {"kind": value}
    if isinstance(value, dict) and "kind" in value:
        return {**value, "kind": fold_case(value["kind"])}
    return value


def one_or_many(single: Callable[[Any], Any]) -> BeforeValidator:
    """Accepts one value or a list of them, and reports a bad item at its own index."""

    def convert(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return single(value)
        items = []
        for index, item in enumerate(value):
            try:
                items.append(single(item))
            except ValueError as error:
                raise FieldError((index,), str(error)) from None
        return items

    return BeforeValidator(convert)


ByKind = BeforeValidator(_fold_kind)
