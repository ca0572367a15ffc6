"""Reads a launch's flags and variables as the job's settings, and notes those that it leaves."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from stress.deployment import settings
from stress.deployment.launch import Launch
from stress.deployment.settings import JobSettings, Setting
from stress.deployment.shell.files import Files
from stress.deployment.shell.values import is_known, known_part, quoted_marks, unknown_names
from stress.errors import BadInput
from stress.scenario.document import parse

_VLLM_SHORT = {
    "n": "nnodes",
    "r": "node_rank",
    "q": "quantization",
    "ep": "enable_expert_parallel",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "O": "compilation_config",
    "dpa": "data_parallel_address",
    "dpr": "data_parallel_start_rank",
    "dpn": "data_parallel_rank",
}
# Beside the spellings that logs have too. A dot leads into a flag's JSON.
_NUMBERS = {
    "ep": "ep ep_size expert_parallel_size",
    "draft_tokens": "speculative_num_draft_tokens",
    "draft_steps": "speculative_num_steps",
    "draft_width": "speculative_eagle_topk",
    "extra_tokens": "spec_tokens num_speculative_tokens speculative_config.num_speculative_tokens",
    "redundant_experts": "eplb_config.num_redundant_experts",
    "eplb_steps": "eplb_config.step_interval eplb_step_interval eplb_rebalance_num_iterations",
    "graph_batch": "compilation_config.max_cudagraph_capture_size cuda_graph_config.decode.max_bs",
    "capacity": "vllm_moe_dp_chunk_size",
    "timeout": "all2all_timeout_seconds",
    "context": "max_model_len context_length",
}
_SWITCHES = {
    "expert_parallel": "enable_expert_parallel",
    "eager": "enforce_eager disable_cuda_graph disable_decode_cuda_graph",
    "mixed_batches": "enable_mixed_chunk",
    "eplb": "enable_eplb",
}
_TEXTS = {
    "graph_sizes": "cuda_graph_bs cuda_graph_bs_decode cudagraph_capture_sizes "
    "compilation_config.cudagraph_capture_sizes cuda_graph_config.decode.bs",
    "graph_mode": "compilation_config.cudagraph_mode cuda_graph_backend_decode "
    "cuda_graph_config.decode.backend",
    "deepep_config": "deepep_config",
    "optimization": "optimization_level",
    "speculation": "speculative_algorithm speculative_algo",
    "eplb_async": "eplb_config.use_async",
    "v2_mode": "deepep_v2_mode",
    "quantization": "quantization",
    "dispatch_dtype": "deepep_dispatcher_output_dtype",
    "role": "disaggregation_mode kv_transfer_config.kv_role",
}
_KEYS = settings.KEYS | {
    spelling: key
    for table in (_NUMBERS, _SWITCHES, _TEXTS)
    for key, spellings in table.items()
    for spelling in spellings.split()
}
# A scenario can do without these, so nobody is asked for them.
_DISPENSABLE = ("model", "context", "role", "deepep_config")
_SECTIONS = {
    cut(".")[0] for name in _KEYS if "." in name for cut in (name.partition, name.rpartition)
}
_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class Flag:
    # As it is written, and in one spelling: `--tp-size` and `tp_size`.
    written: str
    name: str
    values: tuple[str, ...]
    origin: str
    # The unknown values on which it depends whether it is given at all.
    guards: tuple[str, ...] = ()

    @property
    def place(self) -> str:
        return f"{self.written} at {self.origin}"


@dataclass(frozen=True)
class Question:
    """A flag that matters, and the unknown values that it depends on."""

    flag: Flag
    names: tuple[str, ...]


@dataclass
class ReadLaunch:
    launch: Launch
    flags: list[Flag]
    job: JobSettings = field(default_factory=JobSettings)
    questions: list[Question] = field(default_factory=list)
    # The flags that mean nothing to the synthetic ranks, or whose value is unknown.
    unused: list[Flag] = field(default_factory=list)
    # The variables that stand among the flags, and may hold more of them.
    open_ends: list[str] = field(default_factory=list)
    # The GPUs of each of the job's commands, by CUDA_VISIBLE_DEVICES.
    devices: set[frozenset[str]] = field(default_factory=set)


def read_launch(launch: Launch, files: Files) -> ReadLaunch:
    """Raises `BadInput`."""
    flags = _with_config_files(_split(launch), launch.engine, files)
    read = ReadLaunch(launch, flags)
    read.job.settings["engine"] = Setting(launch.engine, launch.origin)
    variables = (
        Flag(name, name.lower(), (word.text,), word.origin)
        for name, word in launch.environment.items()
        if name.startswith(("VLLM_", "SGLANG_")) and name.lower() in _KEYS
    )
    # A later flag outranks an earlier one, and any outranks a variable.
    for flag in (*variables, *(part for one in flags for part in _opened(one))):
        key = _KEYS.get(flag.name)
        is_a_switch = key in _SWITCHES or key in settings.SWITCHES
        used = 0 if is_a_switch else len(flag.values) if key == "graph_sizes" else 1
        read.open_ends += unknown_names(*(v for v in flag.values[used:] if not known_part(v)))
        read.questions = [
            one for one in read.questions if flag.guards or _KEYS.get(one.flag.name, "") != key
        ]
        names = (*flag.guards, *unknown_names(*flag.values[:used]))
        if (
            names
            and (key or flag.name in _SECTIONS - {"kv_transfer_config"})
            and key not in _DISPENSABLE
        ):
            read.questions.append(Question(flag, tuple(dict.fromkeys(names))))
        elif key is None or (names and key not in ("model", "deepep_config")):
            read.unused.append(flag)
        elif value := _value(flag, key, is_a_switch):
            read.job.settings[key] = Setting(value, flag.place)
        else:
            read.job.settings.pop(key, None)
    if (read.job.number("attention_dp") or 1) > 1:
        read.job.settings["dp_attention"] = read.job.settings["attention_dp"]
    return read


def _split(launch: Launch) -> list[Flag]:
    """A word that follows no flag is the model."""
    flags = [Flag("the model", "model", (), launch.origin)]
    for text, origin in launch.arguments:
        # A manifest may have a flag and its value as one item.
        written, *value = re.split(r"=|\s+", text, maxsplit=1)
        if re.fullmatch(r"-O\d", written):
            written, value = "--optimization-level", [written[2:]]
        if _FLAG.match(known_part(written)):
            name = _name(known_part(written), launch.engine)
            guards = tuple(unknown_names(written))
            flags.append(Flag(known_part(written), name, tuple(value), origin, guards))
        elif text:
            flags[-1] = replace(flags[-1], values=(*flags[-1].values, text))
    return _without_guards_in_common(
        [flag for flag in flags if flag.values or flag.name != "model"]
    )


def _without_guards_in_common(flags: list[Flag]) -> list[Flag]:
    """A flag that both branches of a test add in the same way does not depend on that test."""
    plain = [(flag.name, flag.guards, tuple(map(known_part, flag.values))) for flag in flags]
    counts = Counter(plain)
    return [
        replace(flag, guards=(), values=same[2])
        if flag.guards and counts[same] > 1 and all(same[2])
        else flag
        for flag, same in zip(flags, plain, strict=True)
    ]


def _name(written: str, engine: str) -> str:
    section, dot, rest = written.lstrip("-").replace("-", "_").partition(".")
    if engine == "vllm":
        return _VLLM_SHORT.get(section, section) + dot + rest
    # SGLang takes any start of a name that fits only one.
    fitting = [name for name in _KEYS if name.startswith(section) and len(section) > 4]
    is_short = section not in _KEYS and len({_KEYS[name] for name in fitting}) == 1
    return fitting[0] if is_short else section


def _with_config_files(flags: list[Flag], engine: str, files: Files) -> list[Flag]:
    """The flags in a `--config` file come first, so that those of the command outrank them."""
    from_files = []
    for flag in flags:
        if flag.name == "config" and flag.values:
            if (file := files.read(flag.values[0])) is None:
                raise BadInput(
                    f"{flag.origin}: the file of --config holds more flags, and is not here. "
                    "Put it beside the launch"
                )
            document = parse(file.text, file.origin.rpartition(":")[0])
            for key, value in document.root.items() if isinstance(document.root, dict) else ():
                if value is not None and value is not False:
                    origin = document.origin((key,))
                    from_files.append(Flag(f"--{key}", _name(key, engine), _texts(value), origin))
    return [*from_files, *(flag for flag in flags if flag.name != "config")]


def _texts(value: Any) -> tuple[str, ...]:
    items = () if value is True else value if isinstance(value, list) else [value]
    return tuple(
        item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in items
    )


def _opened(flag: Flag) -> Iterator[Flag]:
    """A flag that takes JSON, as one flag for each of its keys."""
    if flag.name.startswith("no_") and flag.name[3:] in _KEYS:
        yield replace(flag, name=flag.name[3:], values=("false",))
        return
    text = flag.values[0] if flag.name in _SECTIONS and flag.values else ""
    if not text.lstrip().startswith("{"):
        yield flag
        return
    try:
        # An unknown number stands in the text with no quotes.
        data = json.loads(quoted_marks(text))
    except (ValueError, RecursionError):
        if is_known(text) and not flag.guards:
            raise BadInput(
                f"{flag.origin}: {flag.written} is not JSON once the shell has taken its quotes"
            ) from None
        yield flag
        return
    for key, value in data.items():
        if value is not None:
            values = _texts(value) or ("true",)
            written, name = f"{flag.written} {key}", f"{flag.name}.{key}"
            yield from _opened(Flag(written, name, values, flag.origin, flag.guards))


def _value(flag: Flag, key: str, is_a_switch: bool) -> str:
    """Empty for a setting that is turned off."""
    first = flag.values[0] if flag.values else ""
    if is_a_switch:
        return "" if first.lower() == "false" else "true"
    if key == "graph_sizes":
        return " ".join(re.findall(r"\d{1,6}", " ".join(flag.values)))
    if key in _TEXTS or key in settings.WORDS:
        return first
    if key == "chunk" and first == "-1":
        return first
    if (number := settings.number_in(first)) is not None:
        return str(number or "")
    if first == "-1" or key in _DISPENSABLE:
        return ""
    raise BadInput(f"{flag.origin}: {flag.written}: expected a whole number, got {first!r:.60}")
