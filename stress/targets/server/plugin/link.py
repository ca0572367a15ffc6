"""The agent's side of the plugin: it offers it to the engine, reads markers and places orders."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from stress.analysis.server_evidence import AuditedCall, EngineMarkers
from stress.targets.server.plugin import epstress_vllm as plugin
from stress.targets.server.plugin.epstress_vllm import Order, Slot

_NAME = "epstress_vllm"


class PluginOrder:
    """One fault that a rank has been told to fire."""

    def __init__(self, slots: memoryview) -> None:
        self._slots = slots

    @property
    def has_fired(self) -> bool:
        return bool(self._slots[Order.FIRED_NS])

    @property
    def is_over(self) -> bool:
        return bool(self._slots[Order.OVER])

    def withdraw(self) -> None:
        self._slots[Order.ACTION] = 0


class PluginLink:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._slots: dict[int, memoryview] = {}

    def offer(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Lay the plugin out as an installed package. Returns the variables that point to it."""
        packages = self._folder / "packages"
        info = packages / f"{_NAME}-1.dist-info"
        info.mkdir(parents=True)
        shutil.copy(plugin.__file__, packages)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(
            f"[vllm.general_plugins]\n{_NAME} = {_NAME}:register\n"
        )
        path = os.pathsep.join(filter(None, (environment.get("PYTHONPATH"), str(packages))))
        variables = {"PYTHONPATH": path, plugin.FOLDER_VARIABLE: str(self._folder)}
        if (allowed := environment.get("VLLM_PLUGINS")) is not None:
            variables["VLLM_PLUGINS"] = ",".join(filter(None, (allowed, _NAME)))
        return variables

    @property
    def refusal(self) -> str | None:
        path = self._folder / plugin.REFUSAL_NAME
        return (path.read_text() or None) if path.exists() else None

    def markers(self, pid: int) -> EngineMarkers | None:
        """None until that process has passed a hook."""
        if pid not in self._slots:
            if not (path := self._folder / f"{pid}.slots").exists():
                return None
            self._slots[pid] = plugin.open_slots(path)
        # Counts from two moments could look like a call that was left out.
        live, slots = self._slots[pid][: len(Slot)], None
        while slots != (again := live.tolist()):
            slots = again
        assert slots is not None
        return EngineMarkers(
            syncs=slots[Slot.SYNC],
            dispatches=slots[Slot.DISPATCH],
            combines=slots[Slot.COMBINE],
            dummy_batches=slots[Slot.DUMMY_BATCH],
            layers_begun=slots[Slot.LAYERS_BEGUN],
            layers_ended=slots[Slot.LAYERS_ENDED],
            inside=plugin.PHASES[slots[Slot.INSIDE] - 1] if slots[Slot.INSIDE] else None,
        )

    def order(
        self, pid: int, action: str, phase: str, duration_s: float | None
    ) -> PluginOrder | None:
        """None if the rank has no room for another."""
        slots = self._slots[pid]
        if (index := slots[Slot.ORDERS]) == plugin.MAX_ORDERS:
            return None
        order = plugin.order_slots(slots, index)
        order[Order.FIRED_NS] = order[Order.OVER] = 0
        order[Order.PHASE] = plugin.PHASES.index(phase)
        order[Order.DURATION_NS] = round((duration_s or 0) * 1e9)
        order[Order.ACTION] = plugin.ACTIONS.index(action)
        slots[Slot.ORDERS] = index + 1
        return PluginOrder(order)

    def clear_orders(self) -> None:
        for slots in self._slots.values():
            slots[Slot.ORDERS] = 0

    def begin_audit(self) -> None:
        for pid, slots in self._slots.items():
            (self._folder / f"{pid}.audit").write_text("")
            slots[Slot.AUDITS_LEFT] = plugin.AUDITED_CALLS

    def end_audit(self) -> dict[int, tuple[AuditedCall, ...]]:
        """By process id, the calls that were made since `begin_audit`."""
        audits = {}
        for pid, slots in self._slots.items():
            slots[Slot.AUDITS_LEFT] = 0
            # The last piece is empty, or a line that is still being written.
            lines = (self._folder / f"{pid}.audit").read_text().split("\n")[:-1]
            audits[pid] = tuple(AuditedCall(**json.loads(line)) for line in lines)
        return audits
