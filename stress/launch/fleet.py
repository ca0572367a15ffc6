"""The driver's hold on its agents. No call waits without a deadline, or on a silent agent."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import ray

from stress import __version__
from stress.errors import CannotStart
from stress.launch.addresses import data_network_for
from stress.launch.hosts import why_lost
from stress.launch.placement import Placement
from stress.scenario.schema import Scenario
from stress.softnic.process import Question
from stress.targets.reports import Launch, NodeInfo, NodeReport, interface_defaults
from stress.targets.synthetic.rank.job import Job
from stress.targets.synthetic.target import SyntheticRanks
from stress.targets.target import Target

_SLICE_S = 0.1
_PARTS = 8
_CLOCK_SAMPLES = 3
_CLOSE_S = 10.0
# A longer gap between two looks means that the driver itself was not running.
_LONGEST_SLICE_S = 0.5


class Fleet:
    def __init__(self, placement: Placement, local: Callable[[Scenario], Launch] | None) -> None:
        """`local` gives a launch in the driver's surroundings, if Ray is embedded."""
        self._placement = placement
        self._local = local
        self.infos: list[NodeInfo] = []
        # Each host's monotonic clock less the driver's, and the bound on its error.
        self.offsets_ns: list[tuple[int, int]] = []
        # Nodes whose agent has died, with Ray's words for it.
        self.lost: dict[int, str] = {}
        self.silence_s = dict.fromkeys(self.nodes, 0.0)
        self.reusable = True
        # What the last run knew of a server that it has left running for the next.
        self.kept: object = None
        self._polls: dict[Any, int] = {}
        self._polled_s = 0.0

    @property
    def nodes(self) -> range:
        return range(len(self._placement.agents))

    @property
    def hosts(self) -> int:
        return len({info.boot_id for info in self.infos})

    def call(
        self,
        method: str,
        arguments: Mapping[int, Sequence[Any]],
        timeout_s: float,
        check: Callable[[], None] = lambda: None,
    ) -> dict[int, Any]:
        """Call the agents that `arguments` names. Those that do not answer are left out."""
        agents = self._placement.agents
        pending = {
            getattr(agents[node], method).remote(*values): node
            for node, values in arguments.items()
            if node not in self.lost
        }
        answers: dict[int, Any] = {}
        end = time.monotonic() + timeout_s
        while pending and time.monotonic() < end:
            check()
            answers |= self._gather(pending)
        return answers

    def call_all(self, method: str, *values: Any, timeout_s: float) -> dict[int, Any]:
        return self.call(method, dict.fromkeys(self.nodes, values), timeout_s)

    def submit(self, node: int, function: Callable[..., Any], *values: Any) -> Any:
        """Start a function on a node. `collect` takes what this returns, mapped to the node."""
        return self._placement.agents[node].execute.remote(function, *values)

    def ask_usage(self, nodes: Iterable[int]) -> dict[Any, int]:
        """What `collect` takes, to give each node's `NodeUsage`."""
        agents = self._placement.agents
        return {agents[node].usage.remote(): node for node in nodes if node not in self.lost}

    def ask_nic(self, question: Question) -> dict[Any, int]:
        """What `collect` takes, to give the soft NIC's `Status`."""
        return self.ask_target({0: ("ask_nic", question)})

    def ask_target(self, calls: Mapping[int, Sequence[Any]]) -> dict[Any, int]:
        """What `collect` takes. Each call is the name of a method, and then its arguments."""
        agents = self._placement.agents
        return {agents[n].ask.remote(*call): n for n, call in calls.items() if n not in self.lost}

    def collect(self, pending: dict[Any, int], wait: bool = False) -> dict[int, Any]:
        """Take the calls that have ended out of `pending`. It can `wait` a moment for one."""
        return self._gather(pending, _SLICE_S if wait else 0.0)

    def meet(self, scenario: Scenario, check: Callable[[], None]) -> None:
        """Fill `infos`. Comes before `start`."""
        self.reusable = False
        everywhere = partial(self._everywhere, scenario, check)
        if not self.infos:
            self.infos = everywhere("describe", [[self._local is not None]] * len(self.nodes))
        for node, info in enumerate(self.infos):
            if info.version != __version__:
                raise CannotStart(f"node {node} has epstress {info.version}, not {__version__}")
        if self._local is None:
            found = everywhere("execute", [[data_network_for, scenario]] * len(self.nodes))
            self.infos = [
                dataclasses.replace(info, address=address, interface=interface)
                for info, (address, interface) in zip(self.infos, found, strict=True)
            ]

    def start(self, scenario: Scenario, origin_ns: int, check: Callable[[], None]) -> None:
        """Fork every synthetic rank."""
        self.prepare(scenario, SyntheticRanks, check)
        (port,) = self._everywhere(scenario, check, "ask", [["listen", self.infos[0].address]])
        nic = f"epstress-nic-{secrets.token_hex(8)}" if scenario.topology.has_soft_nic else None
        jobs = [self._job(scenario, node, port, nic) for node in self.nodes]
        self.begin(scenario, jobs, origin_ns, check)

    def prepare(self, scenario: Scenario, kind: type[Target], check: Callable[[], None]) -> None:
        self.kept = None
        launches = ([kind, self._launch(scenario, node)] for node in self.nodes)
        self._everywhere(scenario, check, "prepare", launches)

    def begin(
        self, scenario: Scenario, jobs: Sequence[Any], origin_ns: int, check: Callable[[], None]
    ) -> None:
        """Give each node's target its job. `origin_ns` is when the run began."""
        self._measure_clocks(lambda node: self.call("clock_ns", {node: ()}, 5, check).get(node))
        origins = (origin_ns + offset for offset, _ in self.offsets_ns)
        self._everywhere(scenario, check, "start", zip(self.nodes, jobs, origins, strict=True))
        self.silence_s = dict.fromkeys(self.nodes, 0.0)
        self._polled_s = time.monotonic()

    def poll(self) -> list[NodeReport]:
        """The reports that arrive within a moment."""
        for node in set(self.nodes) - {*self._polls.values(), *self.lost}:
            self._polls[self._placement.agents[node].poll.remote()] = node
        reports = self._gather(self._polls)
        elapsed_s, self._polled_s = time.monotonic() - self._polled_s, time.monotonic()
        for node in self.nodes:
            silence_s = self.silence_s[node] + min(elapsed_s, _LONGEST_SLICE_S)
            self.silence_s[node] = 0.0 if node in reports else silence_s
        return list(reports.values())

    def stop(self, dump_stacks: bool, timeout_s: float) -> list[NodeReport]:
        """Kill every rank. Returns the reports that were still to come, in order."""
        heard = [node for node in self.nodes if self.silence_s[node] < 2]
        asked = dict.fromkeys(heard, (dump_stacks, timeout_s))
        last = self.call("stop", asked, timeout_s + 0.5)
        answered = {ref: node for ref, node in self._polls.items() if node in last}
        earlier: dict[int, NodeReport] = {}
        end = time.monotonic() + 0.5
        while answered and time.monotonic() < end:
            earlier |= self._gather(answered)
        self._polls = {}
        self.reusable = len(last) == len(self.nodes)
        return [*earlier.values(), *last.values()]

    def end_kept(self) -> None:
        """A server's janitor would do this too, but not before the command has returned."""
        if self.kept is not None:
            self.kept = None
            self.call_all("close", timeout_s=_CLOSE_S)

    def release(self) -> None:
        self.end_kept()
        self._placement.release()

    def _everywhere(
        self,
        scenario: Scenario,
        check: Callable[[], None],
        method: str,
        arguments: Iterable[Sequence[Any]],
    ) -> list[Any]:
        asked, timeout_s = dict(enumerate(arguments)), scenario.deadlines.placement
        answers = self.call(method, asked, timeout_s, check)
        for node in asked.keys() - answers.keys():
            why = self.lost.get(node, f"it did not answer within {timeout_s:g} s")
            raise CannotStart(f"the agent of node {node} did not start: {why}")
        return [answers[node] for node in asked]

    def _gather(self, pending: dict[Any, int], wait_s: float = _SLICE_S) -> dict[int, Any]:
        if not pending:
            time.sleep(wait_s)
            return {}
        # The driver goes over every rank each time, so a large fleet is heard a part at a time.
        enough = 1 + len(pending) // _PARTS
        if wait_s and not ray.wait(list(pending), num_returns=enough, timeout=wait_s)[0]:
            return {}
        answers = {}
        for ref in ray.wait(list(pending), num_returns=len(pending), timeout=0)[0]:
            node = pending.pop(ref)
            try:
                answers[node] = ray.get(ref)
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, CannotStart | OSError):
                    raise CannotStart(f"node {node}: {error.cause}") from None
                raise
            except ray.exceptions.RayError as error:
                self.lost[node] = why_lost(error)
        return answers

    def _measure_clocks(self, read: Callable[[int], int | None]) -> None:
        """One reading for each real host, taken from the quickest of a few round trips."""
        by_host: dict[str, tuple[int, int]] = {}
        for node, info in enumerate(self.infos):
            samples = []
            for _ in range(0 if info.boot_id in by_host else _CLOCK_SAMPLES):
                before, theirs, after = time.monotonic_ns(), read(node), time.monotonic_ns()
                if theirs is None:
                    raise CannotStart(f"the agent of node {node} stopped answering")
                samples.append(((after - before) // 2, theirs - (before + after) // 2))
            if samples:
                error, offset = min(samples)
                by_host[info.boot_id] = (offset if abs(offset) > error else 0, error)
        self.offsets_ns = [by_host[info.boot_id] for info in self.infos]

    def _launch(self, scenario: Scenario, node: int) -> Launch:
        if self._local is not None:
            return self._local(scenario)
        env, defaults = dict(scenario.env), interface_defaults(self.infos[node].interface)
        if scenario.topology.colocate and self.infos[0].visible_gpus:
            env.setdefault("CUDA_VISIBLE_DEVICES", self.infos[0].visible_gpus)
        return Launch(env=env, defaults=defaults)

    def _job(self, scenario: Scenario, node: int, port: int, nic_socket: str | None) -> Job:
        topology = scenario.topology
        together = self._local is not None or topology.colocate
        return Job(
            scenario=scenario,
            node=node,
            num_hosts=self.hosts,
            ranks_before=node * topology.ranks_per_node if together else 0,
            ranks_on_host=topology.ranks if together else topology.ranks_per_node,
            master=(self.infos[0].address, port),
            nic_socket=nic_socket,
        )
