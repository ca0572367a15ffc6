"""Fills the templates. Text is escaped there; the figures go in as JSON that is never run."""

import base64
import hashlib
from importlib import resources
from typing import Any

from stress.analysis.wording import counted, numbered
from stress.errors import BadInput
from stress.history.results.base import CommandResult
from stress.history.results.compare import CompareResult
from stress.history.results.isolate import IsolateResult
from stress.history.results.series import RepeatResult, ShrinkResult, SweepResult
from stress.history.results.soak import SoakResult
from stress.report.damage import damage_warnings
from stress.report.html import campaigns
from stress.report.html.run import run_content
from stress.report.html.soak import soak_content
from stress.report.html.style import lasting
from stress.report.results import OpenedResult
from stress.report.view.run import RunView
from stress.scenario.document import printable

_MAX_CHARACTERS = 50_000


def render(opened: OpenedResult) -> str:
    """The page of a stored result of any type in `RESULT_TYPES`."""
    folder = opened.folder
    match result := opened.result:
        case SoakResult():
            content = soak_content(folder, result)
        case RepeatResult():
            content = campaigns.repeat_content(folder, result)
        case SweepResult():
            content = campaigns.sweep_content(folder, result)
        case ShrinkResult():
            content = campaigns.shrink_content(folder, result)
        case IsolateResult():
            content = campaigns.isolate_content(result)
        case _:
            content = run_content(RunView(opened))
    # The damage is known only now that the tables have been read.
    return _fill(opened.type, result, content | {"damage": damage_warnings(folder.damage)})


def render_comparison(result: CompareResult) -> str:
    return _fill("compare", result, campaigns.compare_content(result))


def _fill(kind: str, result: CommandResult, content: dict[str, Any]) -> str:
    try:
        import jinja2
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        package = str(error.name).partition(".")[0]
        raise BadInput(f"--html needs another package: pip install {package}") from None
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"counted": counted, "numbered": numbered, "lasting": lasting}
    templates.globals |= campaigns.WORDING
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    # Without charts, a page does not need the several megabytes of plotly.js.
    has_charts = kind in ("run", "soak") or any(content.get("drawn", ()))
    scripts = [*([get_plotlyjs()] if has_charts else []), _asset("page.js")]
    return templates.get_template(f"{kind}.html").render(
        **content,
        kind=kind,
        result=result,
        css=_asset("page.css"),
        scripts=scripts,
        script_hashes=[_hash(script) for script in scripts],
    )


def _visible(value: Any) -> Any:
    """Control characters, and those that reorder text, are spelled out. Markup is our own."""
    if value is None:
        return ""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    text = value if len(value) <= _MAX_CHARACTERS else f"{value[:_MAX_CHARACTERS]}…"
    return "\n".join(printable(line.expandtabs()) for line in text.split("\n"))


def _asset(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text("utf-8")


def _hash(script: str) -> str:
    """As a browser sees it, which is with plain line ends."""
    digest = hashlib.sha256(script.replace("\r\n", "\n").encode()).digest()
    return base64.b64encode(digest).decode()
