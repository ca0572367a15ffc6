"""Finds the engine's command inside `docker run`, `srun`, `ssh`, `bash -c` and their like."""

import re
from collections.abc import Sequence
from dataclasses import replace

from stress.deployment import manifest
from stress.deployment.launch import Launch, Surroundings
from stress.deployment.prefixes import through_prefixes
from stress.deployment.shell.commands import Program, follow
from stress.deployment.shell.interpreter import Context
from stress.deployment.shell.syntax import Source
from stress.deployment.shell.values import State, Word, is_known, known_part, unknown
from stress.errors import BadInput

_MAX_DEPTH = 12
_MODULES = {
    "sglang.launch_server": "sglang",
    "sglang.srt.entrypoints.http_server": "sglang",
    "sglang_router.launch_server": "sglang",
    "dynamo.sglang": "sglang",
    "vllm.entrypoints.openai.api_server": "vllm",
    "vllm.entrypoints.api_server": "vllm",
    "vllm.entrypoints.cli.main": "vllm",
    "dynamo.vllm": "vllm",
}
# Flags that show which engine an image's own entry point, or a wrapper, starts.
_TELLING_FLAGS = {
    "vllm": r"--(enable.expert.parallel|all2all.backend|data.parallel.size.local)(=.*)?",
    "sglang": r"--(moe-a2a-backend|enable-dp-attention|attn-dp-size)(=.*)?",
}
_NAMES_AN_ENGINE = re.compile(r"(vllm|sglang)\s+serve\s|-m\s+(vllm|sglang|dynamo)\.\w")
# These only mention a command.
_MENTIONS = {"pkill", "pgrep", "grep", "egrep", "killall", "sed", "awk", "logger", "curl"}
_SHELLS = {"bash", "sh", "zsh", "dash"}
_CONTAINERS = {"docker", "podman", "nerdctl"}
_STARTERS = {"srun", "sbatch", "exec", "nohup", "setsid", "env", "sudo", "timeout", "mpirun"}
# The options of `docker run` that take no value.
_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|privileged|init|detach|interactive|tty|read-only|publish-all|no-healthcheck"
    r"|oom-kill-disable|replace|quiet)"
)
_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SLURM_NODES = re.compile(r"(?:^| )(?:--nodes[= ]|-N ?)(\d{1,5})\b")
_SLURM_GPUS = re.compile(r" (?:--gres[= ]gpu:|--gpus-per-node[= ])(?:[^\s:]{1,40}:)?(\d{1,3})\b")


class LaunchFinder:
    def __init__(self, context: Context) -> None:
        self.launches: list[Launch] = []
        self._context = context
        self._depth = 0
        # The variables of each container that has a name, which `docker exec` inherits.
        self._containers: dict[str, dict[str, Word]] = {}

    def read_script(self, script: Word, state: State, around: Surroundings) -> None:
        source = Source.at(script.origin)
        for number, line in enumerate(script.text.split("\n"), source.line):
            if line.startswith("#SBATCH"):
                option = Word(line, f"{source.file}:{number}")
                around = _with_slurm(around, option)
                words = [option._replace(text=text.strip("\"'")) for text in line.split()]
                exported = self._environment(Program(words, {}), [""] * len(words))
                state.variables |= state_with(exported).variables
                state.exported |= exported.keys()
        slurm = {
            "SLURM_GPUS_ON_NODE": around.gpus_per_node,
            "SLURM_GPUS_PER_NODE": around.gpus_per_node,
        }
        slurm |= {"SLURM_NNODES": around.nodes, "SLURM_JOB_NUM_NODES": around.nodes}
        own = Word(source.file.rpartition("/")[2], script.origin)
        for name, value in {**slurm, "0": own, "BASH_SOURCE": own}.items():
            if value is not None:
                state.variables.setdefault(name, {"0": value})
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise BadInput(f"{script.origin}: starts shells more than {_MAX_DEPTH} deep")
        follow(script, self._context, state, lambda program: self._read(program, around))
        self._depth -= 1

    def read_manifest(self, text: Word, environment: dict[str, Word]) -> None:
        for container in manifest.containers(text, environment, self._context):
            if isinstance(container.command, Word):
                state = state_with(container.environment)
                self.read_script(container.command, state, container.around)
            elif container.command:
                self._read(Program(container.command, container.environment), container.around)

    def _read(self, program: Program, around: Surroundings) -> None:
        words, first = program.words, program.words[0]
        names = [known_part(word.text).rpartition("/")[2] for word in words]
        edits = names[0] in ("sed", "yq") and any(name.startswith("-i") for name in names)
        if edits and self._context.files.read(words[-1].text):
            why = f"{names[0]} changes {names[-1]}, which init reads as it was before"
            self._context.skipped[f"{first.origin}: {why}"] = None
        if names[0] in _MENTIONS:
            return
        if re.match(r"--?[a-z]", first.text) and self.launches:
            why = "a comment or a missing backslash above cuts these flags off from their command"
            self._context.skipped[f"{first.origin}: {why}"] = None
            return
        around = replace(around, variables=around.variables | program.variables)
        if {"srun", "sbatch", "salloc"} & set(names):
            # A step's own count of nodes is no guide: scripts start one step on each node.
            line = Word(" ".join(word.text for word in words), first.origin)
            step = _with_slurm(around, line)
            around = replace(step, nodes=around.nodes or step.nodes)
        texts = [word.text for word in words]
        if (image := _image_in(texts, names)) and (
            named := re.search(r" --name[= ](\S+)", " ".join(texts[:image]))
        ):
            self._containers[named[1]] = self._environment(program, names[:image])
        if engine := _engine_in(names):
            self._add(program, around, names, *engine)
        elif not self._read_nested(program, around, names):
            self._add_by_flags(program, around, names)

    def _add(
        self,
        program: Program,
        around: Surroundings,
        names: list[str],
        engine: str,
        start: int,
        end: int,
    ) -> None:
        words = program.words
        origin = words[min(start, len(words) - 1)].origin
        if program.is_garbled:
            raise BadInput(f"{origin}: this command is not valid shell: check its quotes")
        command = _program([word.text for word in words], names, engine, start, end)
        environment = self._environment(program, names[:start])
        guards = tuple(dict.fromkeys(self._context.guards))
        self.launches.append(
            Launch(engine, command, words[end:], environment, origin, around, guards)
        )

    def _add_by_flags(self, program: Program, around: Surroundings, names: list[str]) -> None:
        """An image starts its engine itself, and takes only the arguments."""
        texts = [word.text for word in program.words]
        told = (
            e for e, flag in _TELLING_FLAGS.items() if any(re.fullmatch(flag, t) for t in texts)
        )
        image = _image_in(texts, names)
        engine = next(told, "vllm" if image and "vllm-openai" in texts[image] else None)
        if engine is not None:
            start = image + 1 if image else _first_argument(texts)
            self._add(
                program, around, names, engine, start, start + (names[start:][:1] == ["serve"])
            )

    def _read_nested(self, program: Program, around: Surroundings, names: list[str]) -> bool:
        """Follow the script or the manifest that this program is given, if there is one."""
        words, files = program.words, self._context.files
        if names[0] == "tee" and program.stdin and len(words) > 1:
            files.write(words[-1].text, program.stdin, bool({"-a", "--append"} & set(names)))
            return True
        if names[0] in ("kubectl", "oc") and program.stdin:
            self.read_manifest(program.stdin, {})
            return True
        at, script, arguments = len(words), None, []
        has_a_shell = False
        for index, (word, name) in enumerate(zip(words, names, strict=True)):
            if word.text == "--":
                continue
            option = words[index - 1 - (words[index - 1].text == "--")].text
            is_code = has_a_shell and re.fullmatch(r"-[a-z]*c[a-z]*", option)
            if is_code or _NAMES_AN_ENGINE.search(word.text):
                at, arguments = index, words[index + 2 :]
                script = word._replace(text=word.text.removeprefix("--wrap="))
                break
            is_a_script = name.endswith((".sh", ".bash", ".sbatch", ".slurm"))
            starts = has_a_shell or not index or names[0] in _STARTERS
            if is_a_script and starts and (script := files.read(word.text)):
                at, arguments = index, words[index + 1 :]
                break
            has_a_shell |= name in _SHELLS
        if script is None and program.stdin and (has_a_shell or {"ssh", "sbatch"} & set(names)):
            script = program.stdin
        if script is None:
            return False
        given = {name: Word(text, "--env") for name, text in self._context.given.items()}
        state = state_with(given | self._environment(program, names[:at]))
        state.arguments = list(arguments)
        self.read_script(script, state, around)
        return True

    def _environment(self, program: Program, before: Sequence[str]) -> dict[str, Word]:
        """What reaches the command that follows the wrappers in `before`."""
        words = program.words[: len(before)]
        outer, passed = through_prefixes(program.environment, words)
        words = words[passed:]
        is_elsewhere = (_CONTAINERS | {"ssh"}) & set(before)
        inner = {} if is_elsewhere else dict(outer)
        for word in words if is_elsewhere and "exec" in before else ():
            inner |= self._containers.get(word.text, {})
        for previous, word in zip(["", *(word.text for word in words)], words, strict=False):
            texts = [word.text]
            option, _, value = word.text.partition("=")
            if "--env-file" in (previous, option):
                file = self._context.files.read(value if option == "--env-file" else word.text)
                texts = file.text.split("\n") if file else []
                if file is None:
                    self._context.skipped[f"{word.origin}: its --env-file is not here"] = None
            elif "--export" in (previous, option):
                texts = (value if option == "--export" else word.text).strip("\"'").split(",")
            elif "--env" in (previous, option) and {"apptainer", "singularity"} & set(before):
                texts = re.split(r",(?=\w+=)", word.text)
            elif previous in ("-u", "--unset") and "env" in before:
                inner.pop(word.text, None)
            elif previous in ("-e", "--env") and "=" not in word.text:
                # Whoever names a variable here has seen to it that `sudo` lets it through.
                named = outer.get(word.text) or program.environment.get(word.text)
                inner[word.text] = named or word._replace(text=unknown(word.text))
            for found in filter(None, map(_ASSIGNMENT.fullmatch, texts)):
                # Other options take such values too, as in `--ulimit memlock=-1`.
                if found[1].isupper() or previous in ("-e", "--env"):
                    inner[found[1]] = word._replace(text=found[2])
        return inner


def state_with(environment: dict[str, Word]) -> State:
    return State({name: {"0": word} for name, word in environment.items()}, set(environment))


def _engine_in(names: list[str]) -> tuple[str, int, int] | None:
    """The engine, and where its program's words start and end."""
    for at, name in enumerate(names):
        serves = names[at + 1 : at + 2] == ["serve"]
        if name in ("vllm", "sglang") and serves:
            return name, at, at + 2
        if name in _MODULES:
            return _MODULES[name], at, at + 1 + serves
    return None


def _program(texts: list[str], names: list[str], engine: str, start: int, end: int) -> list[str]:
    """The words that start the engine, with their paths where those are known."""
    if names[start:end] == [engine, "serve"]:
        return [texts[start] if is_known(texts[start]) else engine, "serve"]
    if start == end or names[start] not in _MODULES or names[start].startswith("dynamo."):
        return [engine, "serve"]
    pythons = (texts[at] for at in reversed(range(start)) if names[at].startswith("python"))
    return [next(filter(is_known, pythons), "python3"), "-m", *names[start:end]]


def _first_argument(texts: list[str]) -> int:
    """Of a program that is not known by name: its first flag, or the model just before that."""
    if "serve" in texts:
        return texts.index("serve")
    flag = next((at for at, text in enumerate(texts) if text.startswith("--")), 0)
    return flag - bool(flag and re.fullmatch(r".+/.+(?<!\.py)(?<!\.sh)", texts[flag - 1]))


def _image_in(texts: list[str], names: list[str]) -> int | None:
    if "run" not in names or not _CONTAINERS & set(names[: names.index("run")]):
        return None
    at = names.index("run") + 1
    while at < len(texts) and texts[at].startswith("-"):
        at += 1 if "=" in texts[at] or _SWITCH.fullmatch(texts[at]) else 2
    return at if at < len(texts) else None


def _with_slurm(around: Surroundings, line: Word) -> Surroundings:
    nodes, gpus = _SLURM_NODES.search(line.text), _SLURM_GPUS.search(line.text)
    return replace(
        around,
        nodes=line._replace(text=nodes[1]) if nodes else around.nodes,
        gpus_per_node=line._replace(text=gpus[1]) if gpus else around.gpus_per_node,
    )
