"""Finds the kinds of fault in the modules of this folder."""

import functools
import importlib
import operator
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import Field

from stress.faults.base import Fault
from stress.faults.rank_fault import RankFault
from stress.fields.problems import ByKind


@functools.cache
def fault_kinds() -> dict[str, type[Fault]]:
    """Each class whose `kind` is a `Literal`, by that kind. The faults of a rank come first."""
    kinds: dict[str, type[Fault]] = {}
    for found in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        for member in vars(importlib.import_module(found.name)).values():
            if getattr(member, "__module__", None) != found.name or not isinstance(member, type):
                continue
            if issubclass(member, Fault):
                for kind in get_args(member.model_fields["kind"].annotation):
                    if kinds.setdefault(kind, member) is not member:
                        raise TypeError(f"{member} and {kinds[kind]} both have the kind {kind}")
    return dict(sorted(kinds.items(), key=lambda item: not issubclass(item[1], RankFault)))


def one_of(classes: Iterable[type[Fault]]) -> Any:
    """The type of a field that holds one of these faults, chosen by its `kind`."""
    return Annotated[functools.reduce(operator.or_, classes), Field(discriminator="kind"), ByKind]
