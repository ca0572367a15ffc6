"""Finds the traceback that a message belongs to, and the phase that the job was in."""

import re
from dataclasses import dataclass, field

from stress.analysis.exception_origin import FRAME
from stress.kinds import Phase
from stress.triage.read.line_windows import LogWindow
from stress.triage.read.lines import LogLine

MAX_TRACEBACK_LINES = 600
MAX_GAP_LINES = 8
MAX_LOOK_AHEAD_LINES = 150
MAX_MILESTONE_LINES = 60

EXCEPTION = re.compile(
    r"(?:E {3,40}|`{1,3}|\*\*)?"
    r"((?:\w{1,40}\.){0,8}\w{0,60}(?:Error|Exception)|Stop(?:Async)?Iteration"
    # A library's class is printed with its module, whatever its name ends in.
    r"|(?:[a-z_]\w{1,40}\.){1,8}[A-Z][a-z]\w{1,60}(?=: )|_?queue\.(?:Empty|Full))"
    r"(?:\(\w{1,40}\))?(?::|(?:```)?$)"
)
_CHAINED = ("During handling of the above", "The above exception was the direct")

# Tried in order, on `file:function` of each frame.
_STAGES = (
    (Phase.DUMMY_BATCH, r":(?:execute_dummy_batch|forward_idle)\b"),
    (
        Phase.GRAPH_CAPTURE,
        r":(?:_?capture(?:_model|_one\w*|_cudagraphs|_begin|_end)?|init_(?:cuda|device)_graphs)\b",
    ),
    (Phase.WARMUP, r":\w*(?:warm_?up|profile_run|determine_(?:num_)?available|autotune)"),
)
_STEPS = (
    (Phase.COMBINE, r"(?:deep_?ep|token_dispatcher|finalize)\S{0,80}:\w*combine"),
    (Phase.DISPATCH, r"(?:deep_?ep|token_dispatcher|finalize)\S{0,80}:\w*dispatch"),
    (Phase.SYNC, r":(?:prepare_(?:dp_attn|mlp_sync)_batch|\w*across_dp|has_unfinished_dp)"),
    (Phase.PREFILL, r":_?forward_(?:extend|prefill)|:event_loop\w*prefill"),
    (Phase.DECODE, r":_?forward_decode|:event_loop\w*decode|graph_runner\.py:replay"),
    (
        Phase.INIT,
        r":(?:init_(?:process_group|device|torch_distributed|distributed\w*|memory_pool|dist)\b"
        r"|load_model|load_weights|initialize_model_parallel|_init_executor|_?initialize_kv_cache"
        r"|ncclCommInitRank)"
        r"|(?:scheduler|/core|core_client|async_llm|llm_engine|/buffer|/elastic)\.py:__init__",
    ),
    (Phase.EXPERTS, r"fused_moe|ep_moe|moe_runner"),
    (Phase.ATTENTION, r"/attention/|flash_attn|flash_mla"),
)
_SAID = (
    (Phase.GRAPH_CAPTURE, r"(?:during|in|while|at) (?:cuda ?)?graphs? captur|cuda graph failed"),
    (Phase.GRAPH_CAPTURE, r"graph_runner\.capture|capturing (?:the )?cuda ?graph"),
    (Phase.WARMUP, r"(?:during|in|while) (?:the )?warm[- ]?up"),
    (Phase.PREFILL, r"(?:during|in) (?:the )?prefill"),
    (Phase.DECODE, r"(?:during|in) (?:the )?decod"),
)
# What an engine logs as it goes. UNKNOWN closes the stage that an earlier line opened.
_MILESTONES = (
    (Phase.UNKNOWN, r"graph end|capturing finished|fired up|startup complete|throughput:|HTTP/1"),
    (Phase.UNKNOWN, r"(?:Prefill|Decode) batch|Load weight end|loading took"),
    (
        Phase.GRAPH_CAPTURE,
        r"Capture cuda graph (?:begin|bs)|Capturing (?:CUDA graph|batches|cudag)",
    ),
    (Phase.INIT, r"Init torch distributed begin|Load weight begin|Starting to load model"),
)


@dataclass
class Traceback:
    frames: list[str] = field(default_factory=list)  # `file:function`, innermost first
    statement: str = ""  # the source line that raised
    header: LogLine | None = None  # the first `Traceback` line of the chain
    ignored: bool = False  # Python printed it and carried on


def traceback_before(window: LogWindow, index: int, writer: str) -> Traceback:
    """The frames that lead up to a line, passing over the lines of other processes."""
    found, gap, below = Traceback(), 0, ""
    for at in range(index - 1, max(index - MAX_TRACEBACK_LINES, 0) - 1, -1):
        line = window[at]
        if "Traceback (most" in line.body and line.writer.startswith(writer):
            found.header, gap = line, 0
            earlier = [window[above].body for above in range(max(at - 3, 0), at)]
            found.ignored = any(text.startswith("Exception ignored") for text in earlier)
            if not any(text.startswith(_CHAINED) for text in earlier):
                break
        elif line.writer != writer:
            continue
        elif frame := FRAME.search(line.body):
            found.statement = found.statement if found.frames else below
            found.frames.append(f"{frame[1]}:{frame[2]}")
            gap = 0
        elif line.body.strip("^~ "):
            gap, below = gap + 1, f"{line.body[:200]} {below[:400]}"
            if gap > MAX_GAP_LINES * (2 if found.header else 1):
                break
            if not found.frames and EXCEPTION.match(line.body) and not line.body.startswith("nccl"):
                break  # the frames above are that exception's
    if not found.frames:
        # A paste may begin below the last frame.
        found.statement = below
    return found


def exception_after(window: LogWindow, index: int) -> int | None:
    """The line that ends the traceback whose header is at `index`."""
    writer, is_interleaved = window[index].writer, False
    for at in range(index + 1, min(index + MAX_TRACEBACK_LINES, len(window))):
        line = window[at]
        if "Traceback (most" in line.body:
            if line.writer == writer:
                break
            is_interleaved = True
        elif EXCEPTION.match(line.body) and (
            # SGLang puts its prefix on the header alone.
            line.writer == writer or not (is_interleaved or (line.writer and writer))
        ):
            return at
    return None


def traceback_follows(window: LogWindow, index: int) -> bool:
    """Whether the process that announces an exception at `index` goes on to print it."""
    after = (window[at] for at in range(index, min(index + MAX_LOOK_AHEAD_LINES, len(window))))
    own = (line.body for line in after if line.writer in (window[index].writer, ""))
    return any("Traceback (most" in body or EXCEPTION.match(body) for body in own)


def starts_in_a_traceback(window: LogWindow) -> bool:
    """Whether a frame is among the first lines, with no header above it."""
    for at in range(min(MAX_GAP_LINES, len(window))):
        if b"Traceback (most" in window.raw[at]:
            break
        if FRAME.search(window[at].body):
            return True
    return False


def cut_phase(window: LogWindow, index: int, frames: list[str]) -> Phase:
    """The phase of a traceback that lacks its inner frames.

    An event loop is named after its server's role, and runs the warm-up too, so it tells nothing.
    """
    frames = frames or _frames_after(window, index, window[index].writer)
    stack = "\n".join(frame for frame in frames if ":event_loop" not in frame)
    return _first(_STAGES, stack) or _first(_STEPS, stack) or last_milestone(window, index)


def phase_of(
    window: LogWindow, index: int, line: LogLine, frames: list[str], printed: Phase
) -> Phase:
    """The phase of the failure. `printed` is the phase that the message itself gives, if any."""
    if printed is Phase.INIT:
        return printed
    if not frames and printed is Phase.UNKNOWN:
        frames = _frames_after(window, index, line.writer)
    stack = "\n".join(frames)
    return (
        _first(_STAGES, stack)
        or (None if printed is Phase.UNKNOWN else printed)
        or _first(_STEPS, stack)
        or _first(_SAID, line.body.lower())
        or last_milestone(window, index)
    )


def _frames_after(window: LogWindow, index: int, writer: str) -> list[str]:
    """The frames below a line, since a library prints its error before Python prints the stack."""
    frames: list[str] = []
    for at in range(index + 1, min(index + MAX_LOOK_AHEAD_LINES, len(window))):
        line = window[at]
        if not line.writer.startswith(writer):
            continue
        if frame := FRAME.search(line.body):
            frames.append(f"{frame[1]}:{frame[2]}")
        elif EXCEPTION.match(line.body) if frames else at > index + 3 * MAX_GAP_LINES:
            break
    return frames


def last_milestone(window: LogWindow, index: int) -> Phase:
    for at in range(index, max(index - MAX_MILESTONE_LINES, 0) - 1, -1):
        if phase := _first(_MILESTONES, window[at].text):
            return phase
    return Phase.UNKNOWN


def _first(rules: tuple[tuple[Phase, str], ...], text: str) -> Phase | None:
    return next((phase for phase, pattern in rules if re.search(pattern, text)), None)
