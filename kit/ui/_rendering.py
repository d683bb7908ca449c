"""The templates, and what they may call."""

from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from .._operator import operations, text
from .._operator.admin import MOST_COUNTED

_PREVIEW = 2000


def link(page: str, **query: object) -> str:
    """Relative, and every page is in one folder, so it works under any prefix and behind any proxy.

    Ids go in the query, because browsers and servers rewrite paths that hold ".." or an encoded slash.
    """
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"./{page}?{given}" if given else f"./{page}"


def _finalize(value: Any) -> Any:
    return text.inert(value, keep="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kit.ui"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals.update(link=link, applies_to=operations.APPLIES_TO, remarks=operations.remarks)
templates.filters.update(
    age=operations.age,
    waiting_for=operations.waiting_for,
    rhythm=operations.rhythm,
    counted=text.counted,
    duration=text.duration,
    relative=text.relative,
    stamp=text.stamp,
    words=lambda name: name.replace("_", " "),
    percent=lambda share: f"{share:.2f}%",
    tally=lambda count, capped=False: f"{count:,}{'+' if capped or count == MOST_COUNTED else ''}",
    text_preview=lambda whole, most=_PREVIEW: text.excerpt(whole, most),
    value_preview=lambda value: text.value_text(value, _PREVIEW),
)
