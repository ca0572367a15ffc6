"""Splits a log line into its text and its prefixes, which say who wrote it and when."""

import re
from dataclasses import dataclass

MAX_PREFIXES = 12
_YEAR_S = 365 * 86400
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_DAYS_BEFORE = (0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334)
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,10})?"
_LEVEL = r"(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)"

# The group's name says what a prefix tells. Every repeat is bounded.
_PREFIX = re.compile(
    rf"""\s{{0,200}}(?:
      (?P<progress>[^|\[]{{0,100}}\d%\s?(?:\|[^|]{{0,300}}|Completed\s)\|[^\[]{{0,30}}
                   \[[^\]]{{0,100}}\])
    | (?P<rank>\[rank\s?\d{{1,5}}\]:? | \[\d{{1,5}},\d{{1,5}}\]<std(?:out|err)>:)
    | (?P<process>\((?:[^()]{{0,80}}pid=\d{{1,10}}|raylet)[^()]{{0,60}}\)
        | \((?:EngineCore|Worker_|A[Pp][Ii]Server)\w{{0,40}}\))
    | (?P<tagged>\[(?:\d{{4}}-\d\d-\d\d[T\ ])?{_CLOCK}(?:\ [A-Z_]{{2,8}}\d{{1,4}}){{1,6}}\])
    | (?P<dated>\[?\d{{4}}[-/]\d\d[-/]\d\d[T\ _]{_CLOCK}(?:Z|\ ?[+-]\d\d:?\d\d)?\]?:?
        | \d{{4}}-\d\d-\d\d\ \d\d:\d\d(?=\ )
        | {_LEVEL}\ (?:\d{{4}}-)?\d\d-\d\d\ {_CLOCK}(?:\ \[?[\w./]{{1,80}}:\d{{1,6}}\])?
        | \[?[IWEF]\d{{3,4}}\ {_CLOCK}(?:\ {{1,8}}\d{{1,16}})?\ [^\s\]]{{1,120}}\]
        | \[[A-Z][a-z]{{2}}\ [A-Z][a-z]{{2}}\ [\ \d]?\d\ {_CLOCK}\ \d{{4}}\]
        | [A-Z][a-z]{{2}}\ [\ \d]?\d\ {_CLOCK}
          (?:\ [^\s:]{{1,64}}\ [^\s:]{{1,64}}:|\ \S{{1,64}}\]:)?)
    | (?P<plain>std(?:out|err)\ [FP]\  | kernel: | {_LEVEL}\ \d{{1,8}}\ \[[\w\ ./:]{{1,120}}\]
        | -?\ ?{_LEVEL}(?::|\ -|\ \||\ )
        | \[\ {{0,8}}\d{{1,10}}\.\d{{1,9}}\] | \[[\w./]{{1,80}}:\d{{1,6}}\])
    | (?P<place>\[pod/[^\]]{{1,200}}\] | [\w.-]{{1,100}}\ \[std(?:out|err)\]
        | \w{{1,40}}[-_][\w.-]{{1,80}}\ {{1,40}}\| | \d{{1,3}}\|[\w.-]{{1,80}}\ {{1,40}}\|
        | [a-z]\w{{1,40}}\ {{2,40}}\|)
    | (?P<local>[\w.-]{{1,80}}:\d{{1,10}}:\d{{1,10}}\ \[\d{{1,3}}\]
        | \[[a-z_]{{1,20}}\d{{1,4}}\]: | \d{{1,4}}:\ )
    | (?P<other>\[[\w\ ./-]{{1,60}}\]:?(?!\() | [|+\u2502](?=\ ) | ```(?=\S)
        | \d{{1,9}}(?::|\s{{1,4}})(?=\[\d{{4}}-|\[rank|\(\w{{1,40}}\ pid=
          | File\ \"|[\w.]{{1,100}}(?:Error|Exception)(?::\ |$)))
    )""",
    re.VERBOSE,
)
_TIME = re.compile(
    r"(?:(?P<month>\d\d)[-/](?P<day>\d\d)[T _]|[IWEF](?P<month2>\d\d?)(?P<day2>\d\d) "
    r"|(?P<name>[A-Z][a-z]{2}) +(?P<day3>\d\d?) )(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d)"
    r"(?:[.,]\d{1,10})?(?P<zone>Z| ?[+-]\d\d:?\d\d)?"
)
_TAG = re.compile(r"(?<![A-Za-z])(?<!ATTN_)(DP|TP|EP|PP|rank=)(\d{1,4})(?!\d)")
_OLD_ENGINE = re.compile(r"EngineCore_(?=\d)")
_ADDRESS = re.compile(r"ip=([\w.:]{1,45})")
# Few lines have markup, so these three are left for `re` to compile.
_AUTO_LINK = r"\[([^\[\]]{1,300})\]\((?:https?|mailto):[^()\s]{0,400}\)"
_ENTITY = r"&(?:lt|gt|amp|quot|nbsp|#\d{2,3}|#x[0-9a-f]{2});"
_MARKDOWN_ESCAPE = r"\\([_*\[\]#<>])"
_QUIET = re.compile(r"DEBUG|INFO|WARN|^\[?[IW]\d{3}")


@dataclass(frozen=True)
class Timestamp:
    """Seconds into the year, since most logs leave the year out."""

    seconds: int
    # A time with a zone and one without may be hours apart for the same moment.
    zoned: bool

    def lead_over(self, other: "Timestamp") -> int:
        """How many seconds earlier than `other` this time is."""
        return (other.seconds - self.seconds + _YEAR_S // 2) % _YEAR_S - _YEAR_S // 2


@dataclass(frozen=True)
class VllmWorker:
    """A vLLM process that is named by its TP index, which is a rank only in the first replica."""

    tensor: int
    replica: int | None
    prefix: str


@dataclass
class LogLine:
    text: str
    body: str = ""  # the text without its prefixes
    logged: bool = False  # a prefix shows that a program wrote it
    quiet: bool = False  # its level is below ERROR
    writer: str = ""  # the same for all lines of one process
    place: str = ""  # the pod or host
    rank: int | None = None
    engine: int | None = None  # vLLM's DP index, which is a rank only without TP
    worker: VllmWorker | None = None  # set if `rank` rests on it
    stamp: Timestamp | None = None


def parse_line(text: str) -> LogLine:
    line = LogLine(_without_markup(text).rstrip())
    at = 0
    for _ in range(MAX_PREFIXES):
        prefix = _PREFIX.match(line.text, at)
        if prefix is None or prefix.lastgroup is None:
            break
        _absorb(line, prefix.lastgroup, prefix[prefix.lastgroup])
        at = prefix.end()
    line.body = line.text[at:].strip()
    return line


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that it is safe to print."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def _without_markup(text: str) -> str:
    if "](" in text:
        text = re.sub(_AUTO_LINK, r"\1", text)
    if "&" in text and re.search(_ENTITY, text):
        import html  # its table of entities is slow to load

        text = re.sub(_ENTITY, lambda entity: html.unescape(entity[0]), text)
    if "\\" in text:
        text = re.sub(_MARKDOWN_ESCAPE, r"\1", text)
    return text.replace("\xa0", " ").replace("\ufeff", "")


def _absorb(line: LogLine, what: str, prefix: str) -> None:
    line.logged |= what != "other"
    if what in ("dated", "tagged") and line.stamp is None:
        line.stamp = _stamp(prefix)
    if what in ("dated", "plain"):
        line.quiet |= bool(_QUIET.search(prefix))
    elif what == "rank":
        line.rank, line.worker = int(re.findall(r"\d+", prefix)[-1]), None
        line.writer += prefix
    elif what in ("process", "tagged"):
        _absorb_tags(line, prefix)
        line.writer += prefix if what == "process" else " ".join(re.findall(r"[A-Z]+P\d+", prefix))
        if address := _ADDRESS.search(prefix):
            line.place = line.place or address[1]
    elif what == "place":
        line.place = prefix.removesuffix("[stderr]").removesuffix("[stdout]").strip("[]| ")
        line.writer += line.place
    elif what == "local":
        line.writer += prefix


def _absorb_tags(line: LogLine, prefix: str) -> None:
    spelled = _OLD_ENGINE.sub("DP", prefix) if "Core_" in prefix else prefix
    tags = {name: int(number) for name, number in _TAG.findall(spelled)}
    if line.rank is not None or tags.get("PP"):
        return
    tensor = tags.get("TP", tags.get("rank="))
    replica = tags.get("DP", line.engine or 0)
    if prefix.startswith("["):
        # With DP-attention SGLang's TP index is the global rank, and so never below the DP index.
        line.rank = tensor if tensor is not None and tensor >= replica else None
    elif "EP" in tags:
        line.rank, line.worker = tags["EP"], None
    elif tensor is None:
        line.engine = tags.get("DP", line.engine)
    else:
        line.worker = VllmWorker(tensor, tags.get("DP", line.engine), prefix)
        line.rank, line.engine = (None if replica else tensor), None


def _stamp(prefix: str) -> Timestamp | None:
    time = _TIME.search(prefix)
    if time is None or (time["name"] and time["name"] not in _MONTHS):
        return None
    month = int(time["month"] or time["month2"] or _MONTHS.index(time["name"]) + 1)
    if not 1 <= month <= 12:
        return None
    days = _DAYS_BEFORE[month - 1] + int(time["day"] or time["day2"] or time["day3"])
    seconds = ((days * 24 + int(time["h"])) * 60 + int(time["m"])) * 60 + int(time["s"])
    zone = (time["zone"] or "").strip().replace(":", "")
    if len(zone) > 1:
        seconds -= int(zone[:3]) * 3600 + int(zone[0] + zone[3:]) * 60
    return Timestamp(seconds, bool(zone))
