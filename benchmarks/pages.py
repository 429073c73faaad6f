"""Write benchmark tables into the manual."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def format_markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def replace_marked_section(page: Path, marker: str, text: str) -> None:
    """Replace the content between `<!-- marker -->` and `<!-- /marker -->` in `page` with `text`."""
    before, after = re.split(rf"(?s)<!-- {marker} -->.*?<!-- /{marker} -->", page.read_text("utf-8"))
    page.write_text(f"{before}<!-- {marker} -->\n\n{text}\n\n<!-- /{marker} -->{after}", "utf-8")
