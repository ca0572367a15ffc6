"""Reads the symptom that the author of a bug report describes, such as a hang or garbled output.

These failures print no message, so the author's words are all that shows them. They count only
where a person wrote them: a healthy log, a prompt or a script's comment may have the same words.
"""

import re
from collections.abc import Iterator
from itertools import takewhile

from stress.kinds import FailureKind as Kind
from stress.triage.decode.evidence import MAX_MESSAGE_CHARS, LogEvent
from stress.triage.decode.mentions import is_a_title, is_prose
from stress.triage.decode.signatures.model import LogSignature
from stress.triage.decode.signatures.model import MessageRole as Role
from stress.triage.read.line_windows import LogWindow
from stress.triage.read.lines import LogLine, printable

DESCRIBED = "described_symptom"
MAX_LINES = 400
MAX_LINES_BEFORE_A_TITLE = 3

# Patterns that few files reach are left for `re` to compile, which keeps the start fast.
_SCRIPT = r"(?i)\.(?:sh|bash|sbatch|slurm|py|ya?ml|json|toml|env|conf)$|(?:docker|make)file$"
_SETS_UP = (
    r"(?:export|set|source|module|FROM|RUN) |#SBATCH|#!|# (?:HELP|TYPE) |apiVersion:|services:"
)
_TIMES_OUT = r"(?:time[ds]?[ -]?outs?\b(?![=:_-]| (?:is|of|to|value|setting|[(=]|\d))|超时)"
_EXCHANGE = r"(?:deep[ _-]?ep|hybrid[ _-]?ep|dispatch|combine|in(?:ter|tra)node|low[ _-]latency)"
_COLLECTIVE = r"(?:nccl|gloo|collective|all[ _-]?(?:reduce|gather)|reduce[ _-]?scatter)"
_OUTPUT = r"(?:outputs?|results?|answers?|responses?|generations?|tokens|text|logits|values|loss)"
_WRONG = r"(?:wrong|incorrect|inaccurate|corrupt(?:ed)?|meaningless|garbage|nonsense|nan)"
# In one sentence the first row wins, since a timeout says more than the hang before it.
_SYMPTOMS = (
    (Kind.EP_TIMEOUT, rf"{_EXCHANGE}\S{{0,20}} (?:\S{{1,20}} )?{_TIMES_OUT}"
                      rf"|{_TIMES_OUT} (?:in|during|on) \S{{0,20}}{_EXCHANGE}"),
    (Kind.COLLECTIVE_TIMEOUT, rf"{_COLLECTIVE} ?(?:\S{{1,20}} )?{_TIMES_OUT}"),
    (Kind.OUT_OF_MEMORY, r"\booms?\b|out[ -]of[ -]memory|显存不足|爆显存"),
    (Kind.ILLEGAL_ADDRESS, r"\b(?-i:IMA)\b|illegal (?:memory|address|access)"),
    (Kind.PROCESS_DIED, r"\bseg(?:mentation)? ?faults?\b|\bcore ?dump(?:s|ed)?\b"),
    (Kind.STALL, r"\b(?:hang(?:s|ed|ing)?|hung|stuck(?:s|ed)?|stall(?:s|ed|ing)?|wedge[sd]?"
                 r"|(?:dead|live)[ -]?lock(?:s|ed)?|freez(?:es?|ing)|froze|unresponsive"
                 r"|(?:stops?|stopped|not) respond(?:ing)?|no (?:response|progress)"
                 r"|(?:block|wait|spin)(?:s|ed|n?ing)? (?:\w{1,10} )?(?:forever|indefinitely)"
                 rf"|(?:watchdog|requests?) {_TIMES_OUT}"
                 r"|never (?:returns|finishes|completes|becomes ready))\b"
                 r"|卡住|卡死|卡在|死锁|无响应|没有响应|hang住"),
    (Kind.WRONG_RESULT, rf"\b(?:garbled|gibberish|nonsensical|{_WRONG} {_OUTPUT}"
                        rf"|{_OUTPUT} (?:is|are|becomes?|became) (?:\w{{1,12}} )?{_WRONG}"
                        r"|(?:produces?|outputs?|generates?|returns?) (?:garbage|nans?)"
                        r"|(?:low|poor|bad|zero|degraded) accuracy|(?:accuracy|precision"
                        r"|correctness) (?:issue|problem|drop|loss|degrad|regress|collaps)\w{0,6})"
                        r"\b|乱码|精度(?:问题|异常|下降)"),
)  # fmt: skip
# A program prints the words of the others itself, also when it goes on.
_SILENT = (Kind.STALL, Kind.WRONG_RESULT)
_TIMEOUTS = (Kind.EP_TIMEOUT, Kind.COLLECTIVE_TIMEOUT)
# These say that something failed, but not how.
_TITLE_FAILS = (
    rf"\b(?:crash(?:es|ed|ing)?|fail(?:s|ed|ing|ures?)?|errors?|exception|{_TIMES_OUT})\b"
    r"|报错|出错|崩溃|失败"
)
_FAILS = r"\b(?:crash(?:es|ed)|fail(?:s|ed) with|following error)\b|报错"
_JOB = (
    r"(?i)\b(?:server|service|job|process|program|script|vllm|sglang|nccl|deepep|model|rank"
    r"|worker|engine|scheduler|request|node|gpu|test|training|inference|benchmark|thread|kernel"
    r"|prefill|decode|dispatch|combine|deployment|output|accuracy)(?:e?s)?\b"
)
_ANYTHING = r"\b(?:it|error)\b|[\u4e00-\u9fff]"
# Each is matched against the text before the symptom.
_DENIES = (
    r"(?i)(?:\b(?:no|not|never|without|nor|avoids?|prevents?|detect\w{0,4}|debug(?:ging)?|fixed"
    r"|resolved|solved)\b|n't|[不没])(?! (?:work|sure|know|start|run))(?: \S{1,20}){0,3} ?$"
    r"|(?:^|\s)(?:--|\.?/)\S{0,80}$"  # an option or a file is named after what it deals with
)
_SUPPOSES = (
    r"(?i)\b(?:may|might|can|could|would|should|otherwise|whether|in case)\b[^,;:]{0,30}$"
    r"|^\W{0,4}if\b[^,]{0,80}$"
)
_IS_OVER = (
    r"(?i)(?: \w{1,12})? (?:(?:does|did) ?n[o']t (?:happen|occur|reproduce)|no longer|detect)"
    r"|(?: \w{1,12}){0,4} (?:is gone|is fixed|went away)"
)


def described(window: LogWindow, file: str) -> LogEvent | None:
    """The first symptom in the report that starts in `window`."""
    lines = [at for at in range(min(len(window), MAX_LINES)) if window.raw[at].strip()]
    if not lines or window[lines[0]].logged or re.search(_SCRIPT, file):
        return None
    top = [window[at] for at in lines[: MAX_LINES_BEFORE_A_TITLE + 1]]
    if any(
        re.match(_SETS_UP, line.text) for line in takewhile(lambda line: not _is_a_fence(line), top)
    ):
        return None
    title = next((at for at, line in zip(lines, top, strict=False) if is_a_title(line)), None)
    found = None
    for at in _written(window, lines, title):
        text = window[at].text[:MAX_MESSAGE_CHARS]
        kind = _in_a_title(text) if at == title else _in_prose(text, title is not None)
        if kind and not (found and kind is Kind.UNKNOWN):
            signature = LogSignature(DESCRIBED, kind, Role.AFTERMATH, ())
            message = printable(text.lstrip("# "))[:MAX_MESSAGE_CHARS]
            found = LogEvent(signature, file, window.numbers[at], message, mentioned=True)
            if kind is not Kind.UNKNOWN:
                break
    return found


def _written(window: LogWindow, lines: list[int], title: int | None) -> Iterator[int]:
    """The lines that a person wrote. With no title, they end at the first line of a log."""
    fenced = False
    for at in lines:
        line = window[at]
        if at == title:
            yield at
        elif _is_a_fence(line):
            fenced = not fenced
        elif line.logged and (title is None or at < title):
            return
        elif not fenced and is_prose(line):
            yield at


def _is_a_fence(line: LogLine) -> bool:
    return line.text.count("```") % 2 == 1


def _in_a_title(text: str) -> Kind | None:
    rows = (*_SYMPTOMS, (Kind.UNKNOWN, _TITLE_FAILS))
    return next((kind for kind, pattern in rows if _states(pattern, text, _DENIES)), None)


def _in_prose(text: str, has_a_title: bool) -> Kind | None:
    """Text with no title may be a program's, so it must name a part of a job."""
    subject = f"{_JOB}|{_ANYTHING}" if has_a_title else _JOB
    sentences = [one for one in re.split(r"(?<=[.!?]) |。", text) if re.search(subject, one)]
    kinds = _SILENT + _TIMEOUTS if has_a_title else _SILENT
    for sentence in sentences:
        for kind, pattern in _SYMPTOMS:
            if kind in kinds and _states(pattern, sentence, _DENIES, _SUPPOSES):
                return kind
    fails = has_a_title and any(_states(_FAILS, one, _DENIES, _SUPPOSES) for one in sentences)
    return Kind.UNKNOWN if fails else None


def _states(pattern: str, sentence: str, *unless_after: str) -> bool:
    return any(
        not any(re.search(words, sentence[: found.start()]) for words in unless_after)
        and not re.match(_IS_OVER, sentence[found.end() :])
        for found in re.finditer(pattern, sentence, re.IGNORECASE)
    )
