"""The options and traits that `gloo` and `nccl` share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stress.backends.spec import BackendSpec
from stress.fields.units import Seconds, Section

if TYPE_CHECKING:
    from stress.scenario.schema import Scenario


class CollectiveOptions(Section):
    # The process group's own timeout. By default it is longer than any of the watchdog's.
    timeout: Seconds | None = None


class CollectiveSpec(BackendSpec):
    options = CollectiveOptions
    # Dispatch waits on the host for the row counts, and sizes its buffers from them.
    can_capture = False
    has_token_capacity = False
    takes_ue8m0_scales = True

    def group_timeout_s(self, scenario: Scenario) -> float | None:
        options: CollectiveOptions = scenario.options
        return options.timeout
