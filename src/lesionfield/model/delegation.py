"""Late binding for the model's convenience methods, such as `Result.save`, whose work upper layers do."""

from pkgutil import resolve_name
from typing import Any


def delegate(target: str, /, *arguments: Any, **options: Any) -> Any:
    """Import `target`, given as "module:function" within the package, and call it."""
    return resolve_name(f"lesionfield.{target}")(*arguments, **options)
