"""Fills a page's template. All values are escaped, and no page holds a script."""

from importlib.resources import files
from typing import Any

import jinja2


def filled(template: str, **values: Any) -> str:
    loader = jinja2.FunctionLoader(lambda name: files("samebits.render").joinpath(name).read_text("utf-8"))
    jinja = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return jinja.get_template(template).render(values)
