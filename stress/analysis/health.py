"""What is wrong with a node in itself, and `doctor`'s verdict on a set of nodes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stress.analysis.known_versions import known_problems
from stress.analysis.node_facts import Difference, differences, facts, size
from stress.analysis.rdma_findings import FabricReport, report_on
from stress.analysis.rdma_paths import RdmaSurvey
from stress.analysis.wording import counted
from stress.kinds import Verdict
from stress.machine.gpus import Gpu
from stress.machine.inventory import Inventory
from stress.machine.xids import HARDWARE_XIDS, SOFTWARE_XIDS

ERROR, WARNING = "error", "warning"
_SMALL_MEMLOCK_BYTES = 2**30
_SMALL_SHM_BYTES = 2**30
_BUSY_GPU_BYTES = 2 * 2**30
_MAX_FABRIC_FINDINGS = 32
_Remark = tuple[str, str]


@dataclass(frozen=True)
class HealthFinding:
    host: str
    severity: str
    message: str


@dataclass(frozen=True)
class Checkup:
    verdict: Verdict
    reason: str
    nodes: dict[str, Inventory]
    silent: dict[str, str]
    """The hosts that gave no inventory, and why."""
    findings: list[HealthFinding]
    differences: list[Difference]
    survey: RdmaSurvey | None = None
    """What the RDMA probe measured, with the nodes numbered in the order of `nodes`."""
    fabric: FabricReport | None = None

    @property
    def odd_hosts(self) -> list[str]:
        """Those that depart from a majority in something vital."""
        odd = {
            host
            for difference in self.differences
            if difference.vital and difference.usual is not None
            for hosts in difference.values.values()
            for host in hosts
        }
        return [host for host in self.nodes if host in odd]


def check_up(
    nodes: Mapping[str, Inventory],
    silent: Mapping[str, str],
    survey: RdmaSurvey | None = None,
    must_probe: bool = False,
) -> Checkup:
    """With `must_probe`, it is inconclusive unless every RDMA path in use was probed."""
    findings = [
        HealthFinding(host, *remark)
        for host, node in nodes.items()
        for remarks in (
            *(_gpus(node), _xids(node), _rdma(node)),
            *(_prerequisites(node, nodes), _versions(node, len(nodes))),
        )
        for remark in remarks
    ]
    hosts = list(nodes)
    fabric = report_on(survey, hosts) if survey else None
    for found in fabric.findings[:_MAX_FABRIC_FINDINGS] if fabric else ():
        findings += [HealthFinding(hosts[node], ERROR, found.reason) for node in found.nodes]
    findings.sort(key=lambda finding: finding.severity != ERROR)
    differing = differences({host: facts(node) for host, node in nodes.items()})
    verdict, reason = _judge(nodes, silent, findings, differing)
    if fabric and fabric.findings:
        reason += f"; the RDMA probe found {counted(len(fabric.findings), 'fault')}"
    elif verdict is Verdict.PASS and (fabric is None or fabric.gaps):
        has_paths = len(nodes) > 1 and any(node.rdma_ports for node in nodes.values())
        if must_probe and not has_paths and fabric is None:
            reason += "; --probe needs two hosts with RDMA ports, so nothing was probed"
        elif must_probe or has_paths:
            reason += (
                f"; {'some' if fabric and fabric.cleared else 'the'} RDMA paths are not cleared"
            )
        verdict = Verdict.INCONCLUSIVE if must_probe else verdict
    return Checkup(verdict, reason, dict(nodes), dict(silent), findings, differing, survey, fabric)


def _judge(
    nodes: Mapping[str, Inventory],
    silent: Mapping[str, str],
    findings: list[HealthFinding],
    differing: list[Difference],
) -> tuple[Verdict, str]:
    reasons = []
    if broken := dict.fromkeys(one.host for one in findings if one.severity == ERROR):
        reasons.append(f"errors on {', '.join(broken)}")
    if vital := [difference.fact for difference in differing if difference.vital]:
        reasons.append(f"the nodes differ in {', '.join(vital)}")
    verdict = Verdict.FAIL if reasons else Verdict.INCONCLUSIVE
    if silent or not nodes:
        reasons.append(f"no answer from {', '.join(silent) or 'any node'}")
    if reasons:
        return verdict, "; ".join(reasons)
    reason = f"no error on {len(nodes)} node{'s' * (len(nodes) > 1)}"
    if not any(node.gpus.devices for node in nodes.values()):
        reason += "; there is no GPU, so only gloo can run"
    elif not any(node.rdma_ports for node in nodes.values()):
        reason += "; there is no RDMA port"
    return Verdict.PASS, reason


def _gpus(node: Inventory) -> Iterator[_Remark]:
    if node.gpus.error and node.prerequisites.nvidia_device_files:
        yield ERROR, f"the NVIDIA driver is here, but NVML says: {node.gpus.error}"
    most_links = max((gpu.nvlinks_up or 0 for gpu in node.gpus.devices), default=0)
    for gpu in node.gpus.devices:
        name = f"GPU {gpu.index}" + (f" ({gpu.uuid})" if gpu.uuid else "")
        yield from ((severity, f"{name} {text}") for severity, text in _gpu(gpu, most_links))


def _gpu(gpu: Gpu, most_links: int) -> Iterator[_Remark]:
    if gpu.error:
        yield ERROR, f"does not answer: {gpu.error}"
    if gpu.nvlinks_up is not None and gpu.nvlinks_up < most_links:
        yield ERROR, f"has {gpu.nvlinks_up} NVLinks up, where another GPU here has {most_links}"
    elif gpu.nvlinks_down:
        yield WARNING, f"has {gpu.nvlinks_down} NVLinks down"
    for reason in gpu.throttling or ():
        yield WARNING if reason == "power cap" else ERROR, f"is throttled: {reason}"
    if gpu.uncorrected_ecc_errors:
        yield ERROR, f"has had {gpu.uncorrected_ecc_errors} uncorrected ECC errors since its reset"
    if gpu.row_remap in ("pending", "failed"):
        yield ERROR, f"has a {gpu.row_remap} remapping of memory rows"
    if gpu.pcie_width and gpu.pcie_max_width and gpu.pcie_width < gpu.pcie_max_width:
        yield WARNING, f"runs at PCIe x{gpu.pcie_width}, and can do x{gpu.pcie_max_width}"
    if gpu.fabric_state not in (None, "ready"):
        yield ERROR, f"has not joined the NVLink fabric: {gpu.fabric_state}"
    if (gpu.memory_used_bytes or 0) > _BUSY_GPU_BYTES:
        yield WARNING, f"already has {size(gpu.memory_used_bytes or 0)} in use"


def _xids(node: Inventory) -> Iterator[_Remark]:
    """Only warnings: the log reaches back past resets, and present damage shows in NVML."""
    for xid in node.xids or ():
        if xid.code not in SOFTWARE_XIDS:
            kind = "hardware " if xid.code in HARDWARE_XIDS else ""
            yield WARNING, f"the kernel log has {kind}Xid {xid.code} for {xid.gpu_uuid or xid.pci}"


def _rdma(node: Inventory) -> Iterator[_Remark]:
    active = [port for port in node.rdma_ports if port.active]
    if active and not any(port.usable for port in active):
        yield ERROR, "RDMA ports are up, but /dev/infiniband has none of their device files"
    if node.rdma_ports and not active:
        yield WARNING, "no RDMA port is up"
    ports = {port.name: port for port in node.rdma_ports}
    for gpu, near in zip(node.gpus.devices, node.gpu_nics, strict=True):
        # A port on the GPU's own switch is there for it. A farther one may just be uncabled.
        if near and active and not (port := ports[near.nic]).active:
            severity = ERROR if near.distance == "PCIe switch" else WARNING
            state = f"{port.state} ({port.physical_state})"
            yield severity, f"{port.name}, the port nearest to GPU {gpu.index}, is {state}"
    for port in active:
        routable = any(gid.routable for gid in port.gids)
        if port.usable and port.link_layer == "Ethernet" and not routable:
            yield WARNING, f"{port.name} has no RoCE v2 GID with a routable address"
    if uncounted := [port.name for port in active if port.usable and not port.has_counters]:
        yield (
            WARNING,
            f"there are no counters for {', '.join(uncounted)}, so no run can prove that it used "
            "RDMA. A pod has them with hostNetwork, the host's sysfs or a device of its own.",
        )


def _versions(node: Inventory, nodes: int) -> Iterator[_Remark]:
    """Only warnings: a version does not show whether a build was patched."""
    for finding in known_problems(node.libraries):
        if nodes > 1 or not finding.problem.needs_several_nodes:
            yield WARNING, f"{finding.message} {finding.advice}"


def _prerequisites(node: Inventory, nodes: Mapping[str, Inventory]) -> Iterator[_Remark]:
    needs = node.prerequisites
    if not node.gpus.devices:
        return
    if needs.shm_bytes is not None and needs.shm_bytes < _SMALL_SHM_BYTES:
        yield WARNING, f"/dev/shm holds only {size(needs.shm_bytes)}, and NCCL keeps buffers there"
    if any(gpu.nvlink_domain for gpu in node.gpus.devices) and not needs.imex_channels:
        shared = sum(_domains(other) == _domains(node) for other in nodes.values()) > 1
        message = "the GPUs are in a multi-node NVLink domain, but there is no IMEX channel"
        yield ERROR if shared else WARNING, message
    if not any(port.active for port in node.rdma_ports):
        return
    limit_bytes = needs.memlock_bytes
    if limit_bytes is not None and limit_bytes < _SMALL_MEMLOCK_BYTES and not needs.ipc_lock:
        yield ERROR, f"memlock is {size(limit_bytes)}: make it unlimited, or add IPC_LOCK"
    if not needs.peer_memory:
        yield WARNING, "nvidia_peermem is not loaded, so GPUDirect RDMA depends on DMA-BUF"
    if not needs.gdrcopy and not (needs.peer_mapping_override and needs.stream_memory_operations):
        yield (
            WARNING,
            "DeepEP V1 across nodes needs IBGDA: the driver options PeerMappingOverride=1 and "
            "EnableStreamMemOPs=1, or else GDRCopy (/dev/gdrdrv)",
        )


def _domains(node: Inventory) -> set[str | None]:
    return {gpu.nvlink_domain for gpu in node.gpus.devices}
