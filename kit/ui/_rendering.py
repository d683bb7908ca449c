"""The templates, and what they may call."""

from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from .._engine.admin import MOST_COUNTED
from . import _operations, _text

_PREVIEW = 2000


def link(page: str, **query: object) -> str:
    """Relative, and every page is in one folder, so it works under any prefix and behind any proxy.

    Ids go in the query, because browsers and servers rewrite paths that hold ".." or an encoded slash.
    """
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"./{page}?{given}" if given else f"./{page}"


def _finalize(value: Any) -> Any:
    return _text.inert(value, keep="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kit.ui"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals.update(link=link, applies_to=_operations.APPLIES_TO, remarks=_operations.remarks)
templates.filters.update(
    age=_operations.age,
    waiting_for=_operations.waiting_for,
    rhythm=_operations.rhythm,
    counted=_text.counted,
    duration=_text.duration,
    relative=_text.relative,
    stamp=_text.stamp,
    words=lambda name: name.replace("_", " "),
    percent=lambda share: f"{share:.2f}%",
    tally=lambda count, capped=False: f"{count:,}{'+' if capped or count == MOST_COUNTED else ''}",
    text_preview=lambda text, most=_PREVIEW: _text.excerpt(text, most),
    value_preview=lambda value: _text.value_text(value, _PREVIEW),
)
