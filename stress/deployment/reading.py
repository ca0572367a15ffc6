"""Reads a launch script, a command or a manifest, and settles on the one launch that it means."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from stress.deployment.flags import Question, ReadLaunch, read_launch
from stress.deployment.launch import Launch, Surroundings
from stress.deployment.manifest import is_manifest
from stress.deployment.shell.files import Files, as_source, read_source
from stress.deployment.shell.interpreter import Context
from stress.deployment.shell.values import OUTPUT, Word, is_known, unknown
from stress.deployment.wrappers import LaunchFinder, state_with
from stress.errors import BadInput
from stress.scenario.document import MAX_FILE_BYTES, decode

_MAX_LISTED = 10
_MAX_LAUNCHES = 256
_OUTPUT = "what a program prints or finds"


@dataclass(frozen=True)
class Answers:
    """What the user says of that which the launch leaves open."""

    variables: dict[str, str] = field(default_factory=dict)
    # The script's own.
    arguments: Sequence[str] = ()
    # More flags for the engine, which outrank the launch's.
    flags: Sequence[str] = ()
    # Which of several launches, from 1.
    pick: int | None = None


@dataclass(frozen=True)
class Deployment:
    name: str
    read: ReadLaunch
    context: Context


def read_deployment(source: str, answers: Answers) -> Deployment:
    """`source` is a file, `-`, or the command itself. Raises `BadInput`."""
    text, path = _text_of(source)
    script = Word(text, f"{path.name}:1")
    context, launches = _launches(script, path.parent, answers)
    if not launches and "@" in context.defaulted:
        # It stopped for want of its arguments, which may not matter here.
        context, launches = _launches(script, path.parent, answers, has_arguments=True)
    more = [Word(flag, "--flags") for flag in answers.flags]
    reads = [
        read_launch(replace(one, arguments=[*one.arguments, *more]), context.files)
        for one in launches[:_MAX_LAUNCHES]
    ]
    if not reads:
        raise BadInput(_nothing_found(path.name, context))
    read = _picked(reads, answers.pick, path.name)
    if read.questions:
        raise BadInput("\n".join(map(asked, read.questions[:_MAX_LISTED])))
    return Deployment(path.stem, read, context)


def asked(question: Question) -> str:
    flag = question.flag
    return f"{flag.origin}: {flag.written} {depends_on(question.names, flag.written)}"


def depends_on(names: Sequence[str], flag: str = "") -> str:
    """The end of a sentence that names unknown values, and says how to give them."""
    variables = [name for name in names if name.isidentifier()]
    ways = [" ".join(f"--env {name}=VALUE" for name in variables)] * bool(variables)
    if any(name.isdecimal() or name in ("@", "#") for name in names):
        ways.append("the script's arguments after --")
    if not ways and flag.startswith("-"):
        ways.append(f"--flags '{flag.split()[0]} VALUE'")
    shown = " and ".join(_OUTPUT if name == OUTPUT else f"${name}" for name in names)
    give = f". Give {' and '.join(ways)}" if ways else ""
    return f"depends on {shown}, which init cannot know{give}"


def _text_of(source: str) -> tuple[str, Path]:
    if source == "-":
        return as_source(decode(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "stdin")), Path("stdin")
    if not os.path.exists(source) and re.search(r"\s-", source):  # noqa: PTH110
        return as_source(source), Path("command")
    return read_source(Path(source)), Path(source)


def _launches(
    script: Word, folder: Path, answers: Answers, has_arguments: bool = False
) -> tuple[Context, list[Launch]]:
    context = Context(Files(folder), answers.variables)
    finder = LaunchFinder(context)
    given = {name: Word(value, "--env") for name, value in answers.variables.items()}
    if is_manifest(script.text):
        finder.read_manifest(script, given)
    else:
        state = state_with(given)
        state.arguments = [Word(text, "the arguments") for text in answers.arguments] or None
        if has_arguments:
            state.variables["#"] = {"0": Word(unknown("#"), script.origin)}
        finder.read_script(script, state, Surroundings())
    # With no flag, it is a sentence that names the command.
    return context, [
        one for one in finder.launches if any(w.text.startswith("-") for w in one.arguments)
    ]


def _nothing_found(name: str, context: Context) -> str:
    commands = "vllm serve, sglang serve or sglang.launch_server"
    lines = [f"{name}: found no command that starts an engine with flags: {commands}"]
    if "@" in context.defaulted:
        lines.append("The script takes arguments: give them after --")
    return "\n".join([*lines, *list(context.skipped)[:_MAX_LISTED]])


def _picked(reads: list[ReadLaunch], pick: int | None, name: str) -> ReadLaunch:
    """The commands of a job's nodes have the same settings, and count as one."""
    jobs: dict[object, ReadLaunch] = {}
    devices: dict[object, set[frozenset[str]]] = {}
    for read in reads:
        values = {(key, one.value) for key, one in read.job.settings.items() if key != "local_dp"}
        key = frozenset(values), frozenset(one.flag.name for one in read.questions)
        read.devices = devices.setdefault(key, set())
        visible = read.launch.environment.get("CUDA_VISIBLE_DEVICES")
        if visible and visible.text and is_known(visible.text):
            read.devices.add(frozenset(re.findall(r"[\w-]+", visible.text)))
        # A node with no rank of its own only takes the requests.
        if key not in jobs or (
            read.job.number("local_dp") and not jobs[key].job.number("local_dp")
        ):
            jobs[key] = read
    distinct = list(jobs.values())
    if pick is None and len(distinct) == 1:
        return distinct[0]
    if pick is not None and 1 <= pick <= len(distinct):
        return distinct[pick - 1]
    lines = [f"{name}: has {len(distinct)} different launches. Choose one with --pick N:"]
    for number, read in enumerate(distinct[:_MAX_LISTED], 1):
        job = read.job
        ranks = "" if read.questions else f"{job.ranks or 1} ranks"
        about = (
            read.launch.engine,
            job.text("role"),
            ranks,
            job.text("exchange"),
            job.text("deepep_mode"),
        )
        lines.append(f"  {number}: {read.launch.origin}, {', '.join(filter(None, about))}")
    if guards := list(
        dict.fromkeys(name for read in distinct for name in read.launch.guards if name)
    ):
        lines.append(f"Which of them runs {depends_on(guards)}")
    raise BadInput("\n".join(lines))
