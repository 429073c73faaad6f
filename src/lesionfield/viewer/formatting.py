"""Formats errors, flags and numbers for the page, which has controls instead of options."""

import re
from dataclasses import fields
from typing import Any

from lesionfield.errors import COMMAND_FORMATTER, Message, MessageFormatter, Refusal
from lesionfield.model import Inputs
from lesionfield.model.quantities import Quantity

Data = dict[str, Any]
"""A JSON object for the page."""

_SCAN_OPTIONS = {field.name for field in fields(Inputs)} | {"onto", "series", "phases", "to"}
_CONTROLS = {
    "box": "a box",
    "at": "the Add tool",
    "not_at": "the Remove tool",
    "liver": "its place under References",
    "blood_pool": "its place under References",
    "new_lesions": "it below",
}
_TEMPLATES = {
    "outside-image": "The {image} does not reach that point. Click where it shows the patient.",
    "outside-ct": "The {image} does not reach that point. To outline there, open the PET alone.",
    "click-outside-box": "The lesion's click is outside that box. Widen the box, or move the click.",
    "empty-box": "That box is too narrow. Drag a box around the whole lesion.",
    "flat-image": "The image is uniform there, so there is nothing to outline.",
    "contradicting-points": "That is the lesion's click. Drag it away first, or remove a part beside it.",
    "bad-margin": "A margin needs a name, and a size of up to {most:g} mm, such as 5, 7.5 or 5,5,8.",
}
_VISIT_NAME = re.compile(r"(?<![\w/\\'-])visit-(\d+)(?![\w/\\-])")  # not in a path or a quoted name


def _format_option(name: str, value: str) -> str | None:
    return COMMAND_FORMATTER.format_option(name, value) if name in _SCAN_OPTIONS else _CONTROLS.get(name)


PAGE = MessageFormatter(_format_option, _TEMPLATES)
"""Replaces options by the page's controls, except scan options, which exist only on the command line."""
_CONTROLS_ONLY = MessageFormatter(lambda name, _: _CONTROLS.get(name), _TEMPLATES)


def format_for_page(message: str | Refusal) -> str:
    """Format `message` for the page, with controls for options, titles for visits and each sentence once."""
    if not isinstance(message, Message | Refusal):
        sentences = dict.fromkeys(re.split(r"(?<=\.) (?=[A-Z])", message))
        return _VISIT_NAME.sub(r"Visit \1", " ".join(sentences))
    text = message.format_for(PAGE)
    hint = "" if text == message.format_for(_CONTROLS_ONLY) else " Options go on the command line."
    return format_for_page(text + hint)


def serialise_number(quantity: Quantity, value: float) -> Data:
    """Serialise `value` of `quantity`: `Quantity` in types.ts."""
    return {"label": quantity.label, "value": quantity.number(value), "unit": quantity.unit}
