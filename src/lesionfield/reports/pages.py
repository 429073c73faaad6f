"""Templates and inline images, shared by all HTML pages."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from lesionfield.model.palette import get_css_colour
from lesionfield.model.quantities import QUANTITIES
from lesionfield.version import __version__

if TYPE_CHECKING:
    from PIL import Image


def render_template(template: str, **values: Any) -> str:
    """Render `template` from reports/templates with `values`, which are escaped unless they are `Markup`."""
    return get_environment().get_template(template).render(**values)


@cache
def get_environment() -> Environment:
    """Return the Jinja environment, with `version`, `quantities`, `colour(label)` and filter `data_url`."""
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(version=__version__, quantities=QUANTITIES, colour=get_css_colour)
    templates.filters["data_url"] = encode_data_url
    return templates


def encode_data_url(image: Image.Image) -> str:
    """Encode `image` as a JPEG data URL, without chroma subsampling so that thin lines keep their colour."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
