"""`python -m benchmarks [NAME...]` times every feature beside its peer, and rewrites the docs' figures."""

import importlib

import click

from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from benchmarks.timing import Row

NAMES = (
    "commands",
    "many_lesions",
    "reading",
    "methods",
    "measuring",
    "following",
    "exports",
    "planning",
    "viewer",
    "serving",
    "finding",
    "cohort",
)
HEADINGS = ("Feature", "lesionfield", "Peer", "Times as fast", "Note")


def format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def build_headline_table() -> str:
    """Return the README's table: the rows of docs/speed.md with a bold feature, without notes."""
    rows = (
        line.split("|")[1:5]
        for line in (DOCS / "speed.md").read_text("utf-8").splitlines()
        if line.startswith("| **")
    )
    return format_markdown_table(
        HEADINGS[:4], ([cell.strip().replace("**", "") for cell in row] for row in rows)
    )


def format_row(row: Row) -> list[str]:
    peer = (
        [f"{row.peer}: {format_duration(row.peer_s)}", f"{row.peer_s / row.ours_s:.1f}"]
        if row.peer_s
        else ["", ""]
    )
    return [
        f"**{row.feature}**" if row.headline else row.feature,
        format_duration(row.ours_s),
        *peer,
        row.note,
    ]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--write/--no-write", default=True, help="Put the tables in docs/speed.md.")
def main(names: tuple[str, ...], write: bool) -> None:
    """Run the named benchmarks, or all. Keep the machine otherwise idle."""
    for name in names or NAMES:
        text = format_markdown_table(
            HEADINGS, map(format_row, importlib.import_module(f"benchmarks.{name}").run())
        )
        click.echo(f"\n{name}\n{text}")
        if write:
            replace_marked_section(DOCS / "speed.md", name, text)
            replace_marked_section(DOCS.parent / "README.md", "speed", build_headline_table())


if __name__ == "__main__":
    main()
