"""What all results share, and how they are read from JSON and written to it."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, PlainSerializer, ValidationError

from stress.errors import BadInput
from stress.kinds import Verdict
from stress.scenario.document import printable

AnyModel = TypeVar("AnyModel", bound="ResultModel")
# Other enumerations are plain `str` here, because a later release may add values to them.
StoredVerdict = Annotated[Verdict, PlainSerializer(str)]


class ResultModel(BaseModel):
    """A result, or a part of one.

    A field has a default if it is not always written, or if an earlier release lacked it. A field
    that was never set is left out of the JSON. Fields that a later release added are kept.
    """

    model_config = ConfigDict(extra="allow", populate_by_name=True, defer_build=True)

    @classmethod
    def read(cls: type[AnyModel], document: Mapping[str, Any], where: str) -> AnyModel:
        """Validate stored JSON. Raises `BadInput`, which names the file `where`."""
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise BadInput(f"{where}: damaged: {printable(_first_problem(error))}") from None

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, by_alias=True)


class CommandResult(ResultModel):
    """The fields that the result of every command has."""

    format: int
    verdict: StoredVerdict
    reason: str
    warnings: list[str] = []


class FolderResult(CommandResult):
    """A result that is stored in a folder of its own."""

    run_id: str
    # Where the folder was written. It may have been moved since.
    path: str


class WhatRan(ResultModel):
    """The back end and transport that ran, and on how many real hosts and GPUs."""

    # Both are None if no run started.
    backend: str | None
    transport: str | None
    hosts: int
    gpus: int
    shared_gpus: bool


class StoredSignature(ResultModel):
    """The stored form of `stress.analysis.signature.Signature`."""

    kind: str
    phase: str | None = None
    mismatch: str | None = None
    exception: str | None = None
    place: str | None = None


def run_id_in(path: str) -> str:
    """The name of a trial's folder. It finds the trial even if its campaign has been moved."""
    return path.partition("?")[0].rpartition("/")[2]


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    keys = [str(key) for key in problem["loc"]]
    if problem["type"] == "missing":
        return f"{'.'.join(keys[:-1]) or 'the result'} has no '{keys[-1]}'"
    return ": ".join(filter(None, (".".join(keys), problem["msg"])))
