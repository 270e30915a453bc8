"""What every generated page shares: its template engine and its color palette."""

from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2 import Environment

# Okabe and Ito's palette, which color-blind readers can distinguish.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")


def render_template(package: str, template_name: str, **context: Any) -> str:
    """Render a Jinja template from `package`, escaping every value."""
    return _get_environment(package).get_template(template_name).render(**context)


@cache
def _get_environment(package: str) -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    return Environment(loader=PackageLoader(package, "."), autoescape=True, undefined=StrictUndefined)
