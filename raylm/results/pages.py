"""The templates of raylm's HTML pages, which share the style in `report.css`."""

import jinja2

from raylm.terminal import cell, plural, printable


def template(name: str) -> jinja2.Template:
    """Load a template by its path in this package. It escapes all that it is given."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raylm.results", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = lambda value: printable(cell(value))
    environment.globals["plural"] = plural
    return environment.get_template(name)
