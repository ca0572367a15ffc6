"""A limit that a scenario is predicted to cross."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Violation:
    # A stable name for the limit.
    limit: str
    # The scenario's key that crosses it.
    field: str
    message: str
    fix: str
    # With requests: the step at which the plan crosses it, and the limit itself.
    step: int | None = None
    threshold: int | None = None

    @property
    def is_of_a_fault(self) -> bool:
        """Whether its key lies under `faults`. A fault crosses a limit on purpose."""
        return re.split(r"[.\[]", self.field)[0] == "faults"

    def __str__(self) -> str:
        return f"{self.field}: {self.message}. Fix: {self.fix}."
