"""Tells a message that a program printed from one that a person or source code mentions."""

import re
from enum import Enum, auto

from stress.triage.read.lines import LogLine


class Occurrence(Enum):
    PRINTED = auto()
    MENTIONED = auto()  # in a title, a sentence or source code: it counts if nothing was printed
    IRRELEVANT = auto()  # denied, caught, searched for, or part of a request


_REQUEST = re.compile(
    r"Received request|Receive: obj=|Finish: obj=|Generated response|\bprompt(?:: |=)['\"]"
    r"|['\"]role['\"]: ?['\"](?:user|assistant)|server_args=|non-default args"
    r"|Generated text:|\"choices\": ?\[|\.py::test_\w{1,100}\[[^\]]{0,200}$"
)
_CODE = re.compile(
    r"(?:except|if|elif|class|def|with) .{1,300}:$|(?:from \S{1,80} )?import \w|catch ?\(|//"
    r"|(?:[$+] )?(?:sudo )?(?:e?grep|dmesg .{0,20}\||export) |.{0,120}\| ?e?grep "
)
_RAISES = re.compile(r"(?:raise|assert|throw|return) |(?:printf?|logger\.\w{1,10})\(|f?\"")
_TAG = r"\[(?:bug|usage|feature|question|help|misc|perf|install|rfc|doc|ci|issue|fix)[\w ]{0,12}\]"
_TITLE = re.compile(rf"{_TAG}|#{{1,6}} |[-*\u2022] |\d\d?\. |title:|re: ", re.IGNORECASE)
_PRINTED = re.compile(
    r"`{0,3}(?:E {3,40})?(?:[\w.]{0,80}(?:Error|Exception)\b|what\(\)|DeepEP|Warning:|NVRM|Fatal"
    r"|Failed:|Assertion|\[?/)"
)
# Patterns that few lines reach are left for `re` to compile, which keeps the start fast.
_SOURCE_LOCATION = r"\.(?:cu|cuh|cc|cpp|c|h|hpp)[:(]\d|NCCL WARN|UCX "
_PERSONAL = r"\b(?:I|[Ww]e|[Mm]y|[Oo]ur|[Aa]nyone)\b(?![/:=])|[\u4e00-\u9fff]"
_NARRATIVE = (
    r"(?i)\b(?:gets?|got|getting|sees?|saw|seen|hits?|crash(?:es|ing)|fails|throws?|raises|causes?"
    r"|causing|leads?|results|runs?|ran|running|but|because|if|when|after|like|similar|about|this"
    r"|it|there|also|same|sometimes|previously|earlier|maybe|might|would|should|avoid|fix(?:es|ed)?"
    r"|no|not|never|without)\b"
)
_DENIAL = (
    r"(?i)(?:\b(?:no|not|never|without|nor|neither|avoids?|prevents?|ruled? out)|n't)\b"
    r"(?! (?:work|sure|know|understand|start|run))[^.,;:!?]{0,40}$"
)
_ADVICE = re.compile(
    r"\b(?:if you|in case of|avoid|prevent|risk of|(?:may|might|can|could) (?:cause|lead|result))"
    r"[^.:]{0,60}$",
    re.IGNORECASE,
)
# Indented code, a warning, a stack dump or a command.
_PASTED = (
    r"^(?: {4}|\t|\W?WARN|(?:Process|Thread) \d|[$+] |python[\d.]{0,5} \S{1,80}(?:\.py| -))"
    r"|Warning: |\.py:\d{1,6}\)$"
)
_PLAN = r"(?i)\b(?:will|would|setting|watching for)\b[^.:]{0,40}$"


def is_a_title(line: LogLine) -> bool:
    return bool(re.match(rf"(?i){_TAG}|#{{1,6}} |title:", line.text))


def is_prose(line: LogLine) -> bool:
    """Whether a person may have written the line: it is no output, request or source code."""
    if line.logged or _REQUEST.search(line.text) or re.search(_SOURCE_LOCATION, line.text):
        return False
    return not (_RAISES.match(line.body) or re.search(_PASTED, line.text))


def quotes_a_timeout(line: LogLine) -> bool:
    """Whether the line's timeout message is in a request's text.

    A kernel's line may also cut into a request's, but it then ends the line, with no closing quote.
    """
    request = _REQUEST.search(line.text)
    timeout = request and re.compile("(?i)time(?:d )?out").search(line.text, request.end())
    return bool(timeout and re.search("['\"]", line.text[timeout.end() :]))


def occurrence(line: LogLine, cue_at: int) -> Occurrence:
    """Whether the cue at offset `cue_at` of the line was printed, mentioned, or is irrelevant."""
    before = line.text[max(cue_at - 300, 0) : cue_at]
    if _REQUEST.search(line.text, 0, cue_at) and (
        not line.text.startswith("DeepEP", cue_at) or re.search("['\"]", line.text[cue_at:])
    ):
        return Occurrence.IRRELEVANT
    if _CODE.match(line.body) and not re.search(_PERSONAL, line.body):
        return Occurrence.IRRELEVANT
    if _RAISES.match(line.body) or "UserWarning:" in before:
        return Occurrence.MENTIONED
    if _ADVICE.search(before) and (line.logged or not re.search(_PERSONAL, line.body)):
        return Occurrence.IRRELEVANT
    if line.quiet and re.search(_PLAN, before):
        return Occurrence.IRRELEVANT
    if line.logged:
        return Occurrence.PRINTED
    if not _TITLE.match(line.text):
        if _PRINTED.match(line.body) or re.search(_SOURCE_LOCATION, before):
            return Occurrence.PRINTED
        in_a_sentence = before in ("A ", "An ") or re.search(_NARRATIVE, before) or "`" in before
        if not (re.search(_PERSONAL, line.body) or in_a_sentence):
            return Occurrence.PRINTED
    # A "not" inside the quoted error denies nothing.
    return (
        Occurrence.IRRELEVANT
        if re.search(_DENIAL, before.partition("Error: ")[0])
        else Occurrence.MENTIONED
    )
