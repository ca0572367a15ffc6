"""Fills the templates. Text is escaped there; the figures go in as JSON that is never run."""

import base64
import hashlib
from importlib import resources
from typing import Any

from stress.analysis.wording import counted, numbered
from stress.errors import BadInput
from stress.report.damage import damage_warnings
from stress.report.page.run import run_content
from stress.report.page.soak import soak_content
from stress.report.page.style import lasting
from stress.report.results import Result
from stress.report.view.run import Run
from stress.scenario.document import printable

_MAX_CHARACTERS = 50_000


def render(result: Result) -> str:
    """Of a run or a soak."""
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
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    scripts = [get_plotlyjs(), _asset("page.js")]
    content = soak_content(result) if result.type == "soak" else run_content(Run(result))
    return templates.get_template(f"{result.type}.html").render(
        **content,
        result=result.document,
        damage=damage_warnings(result.folder.damage),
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
