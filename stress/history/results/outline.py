"""What one command needs from the result of another, whatever its type or release."""

# Pydantic copies mutable defaults.
# ruff: noqa: RUF012

from stress.history.results.base import ResultModel, StoredSignature


class FindingOutline(ResultModel):
    # A soak stores the run's id, and the others store its folder.
    first_trial: str | None = None
    # Only a soak's findings have the rest.
    signature: str | StoredSignature = ""
    kind: str = ""
    phase: str | None = None
    count: int = 1
    message: str = ""
    shrink: str | None = None

    @property
    def can_be_shrunk(self) -> bool:
        return self.shrink is not None or "shrink" not in self.model_fields_set


class ResultOutline(ResultModel):
    # None for a single run.
    type: str | None = None
    finished: bool = True
    trials: int | None = None
    seed: int | None = None
    findings: list[FindingOutline] = []
    looked_for: StoredSignature | None = None
    unstored: list[str] = []
