"""Reads a job's settings from vLLM and SGLang commands, and from what the engines print."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stress.scenario.model_config import ModelConfig

_SERVER_ARGS = ("server_args=ServerArgs", "server_args={")
_SGLANG = ("launch_server", "sglang serve", "sglang.bench_", *_SERVER_ARGS)
_VLLM_LAUNCH = ("vllm serve", "vllm.entrypoints.openai.api_server", "non-default args")
_VLLM = (*_VLLM_LAUNCH, "LLM engine (v")
_OTHER = (
    *("vllm bench", "benchmark_serving", "VLLM_ALL2ALL_BACKEND", "Chunked prefill is enabled"),
    *("DISPATCH_TOKENS_PER_RANK", "in world size", "[config] num_tokens", "- Init COMPLETE"),
)
# A manifest spells a command as a list.
_LISTED = tuple(
    f"{engine}{between}serve"
    for engine in ("vllm", "sglang")
    for between in ('", "', "', '", " - ")
)
MODEL_CONFIG_CUE = '"num_experts_per_tok'
CUES = (*_SGLANG, *_VLLM, *_OTHER, *_LISTED, MODEL_CONFIG_CUE)
_BETWEEN_ITEMS = re.compile(r"""(vllm|sglang)(?:["'], ?["']|\s{0,200}- )serve""")

_SPELLINGS = {
    "model": "model model_path",
    "tp": "tp tp_size tensor_parallel_size tensor_parallel",
    "dp": "dp dp_size data_parallel_size data_parallel",
    "attention_dp": "attn_dp_size attention_data_parallel_size",
    "pcp": "pcp prefill_context_parallel_size",
    "pp": "pp pp_size pipeline_parallel_size",
    "local_dp": "dpl data_parallel_size_local",
    "nodes": "nnodes",
    "world": "nranks size",
    "chunk": "chunked_prefill_size max_num_batched_tokens num_tokens",
    "requests": "max_num_seqs max_running_requests",
    "graph_batch": "cuda_graph_max_bs cuda_graph_max_bs_decode max_cudagraph_capture_size",
    "capacity": "sglang_deepep_num_max_dispatch_tokens_per_rank",
    "v2_capacity": "sglang_deepep_v2_num_max_dispatch_tokens_per_rank",
    "mooncake_capacity": "sglang_mooncake_ep_num_max_dispatch_tokens_per_rank",
    "input_length": "random_input_len random_input input_len",
    "redundant_experts": "ep_num_redundant_experts num_redundant_experts",
    "hidden": "hidden",
    "exchange": "moe_a2a_backend all2all_backend vllm_all2all_backend",
    "deepep_mode": "deepep_mode",
    "dp_attention": "enable_dp_attention",
    "deepep": "enable_deepep_moe",
    "two_batch": "enable_two_batch_overlap enable_dbo",
}
KEYS = {spelling: key for key, spellings in _SPELLINGS.items() for spelling in spellings.split()}
SWITCHES = ("dp_attention", "deepep", "two_batch")
WORDS = ("model", "exchange", "deepep_mode")
_WORD = re.compile(r"[\w./-]{1,300}|[$]")
_NUMBER = re.compile(r"(\d{1,9})([kK]?)")


@dataclass(frozen=True)
class Setting:
    value: str
    origin: str  # file:line
    per_rank: bool = False  # SGLang prints its prefill chunk after dividing it among DP ranks


@dataclass
class JobSettings:
    """The first value that the logs give for each setting."""

    settings: dict[str, Setting] = field(default_factory=dict)
    # Whether sizes are given twice and differ, as they do for a prefill and a decode server.
    ambiguous: bool = False
    # By file, the one DP replica that each vLLM command starts. None if it does not show one.
    replicas: dict[str, set[int | None]] = field(default_factory=dict)
    # A model's config.json, and its file and line.
    model_config: "tuple[ModelConfig, str] | None" = None

    def read(self, line: str, command: str, file: str, number: int) -> None:
        """Take the settings of `command`, which starts with `line`, line `number` of `file`."""
        text, origin = _BETWEEN_ITEMS.sub(r"\1 serve", line), f"{file}:{number}"
        if MODEL_CONFIG_CUE in line and command.lstrip().startswith("{"):
            # It imports pydantic, which takes longer than a small log takes to read.
            from stress.scenario.model_config import model_config

            with contextlib.suppress(ValueError, RecursionError):
                data, _ = json.JSONDecoder().raw_decode(command.lstrip())
                self.model_config = self.model_config or (model_config(data), origin)
            return
        is_printed = any(cue in text for cue in _SERVER_ARGS)
        for engine, cues in (("sglang", _SGLANG), ("vllm", _VLLM)):
            if any(cue in text for cue in cues):
                self.settings.setdefault("engine", Setting(engine, origin))
        words = [w for w in _WORD.findall(command) if w not in ("-", "args")]
        if any(cue in text for cue in _VLLM_LAUNCH):
            self.replicas.setdefault(file, set()).add(_only_replica(words))
        for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
            if before in ("vllm", "sglang") and word == "serve" and after and after[0] not in "-$":
                # In a sentence, the word after `vllm serve` is not a model.
                if re.search(r"[/\d]", after):
                    self.settings.setdefault("model", Setting(after, origin))
            elif key := KEYS.get(word.lstrip("-").replace("-", "_").lower().rpartition(".")[2]):
                is_a_word = word.isalpha() and key != "world" and f"{word}=" not in text
                if not (is_a_word and f"'{word}':" not in text) and (
                    word != "size" or before == "world"
                ):
                    self._set(key, after, origin, per_rank=is_printed)

    def text(self, key: str) -> str:
        return self.settings[key].value if key in self.settings else ""

    def number(self, key: str) -> int | None:
        return int(self.text(key)) if key in self.settings else None

    @property
    def ranks(self) -> int | None:
        """The number of ranks in the expert-parallel group."""
        tp, dp = self.number("tp"), self.number("dp")
        if self.text("engine") == "sglang" and tp:
            return tp
        if dp and (tp or self.text("engine") == "vllm"):
            return (tp or 1) * dp * (self.number("pcp") or 1)
        return max(tp or 0, (self.number("world") or 0) // (self.number("pp") or 1)) or None

    @property
    def certain_ranks(self) -> int | None:
        """`ranks`, or None if it is too unsure for blame, as when vLLM's DP size is missing."""
        size = "tp" if self.text("engine") == "sglang" else "dp"
        whole = size in self.settings and (self.number("pp") or 1) == 1
        return self.ranks if whole and not self.ambiguous else None

    @property
    def ranks_per_node(self) -> int | None:
        if local := self.number("local_dp"):
            size = local * (self.number("tp") or 1)
            if size != self.ranks or size <= 8:  # vLLM prints the DP size here by default
                return size
        nodes, ranks = self.number("nodes"), self.ranks
        if nodes and ranks and (total := ranks * (self.number("pp") or 1)) % nodes == 0:
            return min(total // nodes, ranks) if total // nodes <= 16 else None
        return None

    @property
    def attention_dp(self) -> int:
        """The DP size of SGLang's DP attention, or 1. SGLang divides its batch flags by it."""
        before_1_0 = self.number("dp") if self.text("dp_attention") else None
        return max(self.number("attention_dp") or 1, before_1_0 or 1)

    def _set(self, key: str, value: str, origin: str, per_rank: bool) -> None:
        if key in SWITCHES:
            if value.lower() == "false":
                return
            value = "true"
        elif key in WORDS:
            if value.lower() in ("", "none", "$") or value.startswith("-"):
                return
        elif number := number_in(value.rstrip(".")):
            value = str(number)
        else:
            return
        if key == "attention_dp" and value != "1":
            self.settings.setdefault("dp_attention", Setting("true", origin))
        self.ambiguous |= key in ("tp", "dp") and self.text(key) not in ("", value)
        # A process has communicators of several sizes, and the largest is the world.
        if key not in self.settings or (key == "world" and int(value) > int(self.text(key))):
            self.settings[key] = Setting(value, origin, per_rank)


def number_in(text: str) -> int | None:
    """As vLLM reads it: `8k` is 8000, and `8K` is 8192."""
    found = _NUMBER.fullmatch(text)
    return int(found[1]) * {"": 1, "k": 1000, "K": 1024}[found[2]] if found else None


def gives_settings(line: str) -> bool:
    """Whether the line starts a launch command, or is one in which an engine prints settings."""
    text = _BETWEEN_ITEMS.sub(r"\1 serve", line)
    return any(cue in text for cue in CUES)


def _only_replica(words: list[str]) -> int | None:
    """The DP replica that a vLLM command starts, if it names exactly one."""
    names = (word.lstrip("-").replace("-", "_") for word in words)
    values = dict(zip(names, words[1:], strict=False))
    replica = values.get("data_parallel_rank", values.get("dpn", ""))
    if not replica and values.get("data_parallel_size_local", values.get("dpl")) == "1":
        replica = values.get("data_parallel_start_rank", values.get("dpr", ""))
    return int(replica) if re.fullmatch(r"\d{1,4}", replica) else None
