"""Fills a page's template. All values are escaped, and no page holds a script."""

from functools import cache
from importlib.resources import files
from typing import Any

import jinja2


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FunctionLoader(lambda name: files("samebits.tools._pages").joinpath(name).read_text("utf-8"))
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def filled(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)
