"""Fills a page's template. All values are escaped, and no page holds a script."""

from typing import Any

import jinja2


def filled(package: str, **values: Any) -> str:
    """Render the `page.html` of a command's package, which extends the `base.html` of this one."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(each, "") for each in (package, __package__)])
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("page.html").render(values)
