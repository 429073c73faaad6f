"""`python -m benchmarks.accuracy` scores every method and peer, and rewrites the tables in the docs."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import click

from benchmarks.cases import PUBLIC, CaseSet
from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from benchmarks.peers import PEERS
from benchmarks.scores import ONE_CLICK, SCORED_METHODS, compute_scores
from benchmarks.timing import CACHE
from lesionfield.cohort.case_table import read_table
from lesionfield.cohort.outcomes import Record
from lesionfield.cohort.spreadsheet import to_column_key
from lesionfield.cohort.summary import (
    ALL,
    format_interval,
    format_statistic,
    format_summary_table,
    summarise,
)
from lesionfield.errors import Refusal
from lesionfield.segmentation.registry import METHODS

Summaries = Mapping[tuple[str, str, str], Record]  # by set, method and group

# Guo et al. 2014, section 3: Dice on seven patients.
GUO_DICE = {
    "guo2014": "0.85 ± 0.013",
    "guo2014-pet": "too large",
    "gaussian-mrf": "0.59 ± 0.034",
    "gaussian-mrf:use_ct=false": "better than with CT",
    "fcm": "0.62 ± 0.029",
    "fcm:use_ct=false": "better than with CT",
}
# Jha et al. 2010, table I.
JHA_MEASURES = ("dice", "tanimoto", "true_positive_fraction", "true_negative_fraction")
JHA_SCORES = {
    "jha2010": ("0.735", "0.609", "0.755", "0.9990"),
    "hmrf-em": ("0.582", "0.437", "0.610", "0.9986"),
    "kupinski": ("0.538", "0.429", "0.559", "0.9993"),
    "snakes": ("0.307", "0.215", "0.286", "0.9993"),
}
HEADLINE_SETS = {
    "lung1": "Lung cancer, planning CT",
    "isles": "Infarct, DWI",
    "prostate": "Prostate lesion, ADC map",
    "lung-nodules": "Lung nodule, CT",
    "sarcoma": "Sarcoma, PET/CT, cross-validated",
    "sarcoma-ct": "Sarcoma, CT alone, cross-validated",
    "nema": "Phantom sphere, PET",
    "node-clusters": "Simulated touching nodes in real PET",
    "lung-sim": "Lung tumour, real CT and simulated PET",
    "liver-sim": "Liver lesion, simulated DWI",
}


def format_label(name: str) -> str:
    """Return a method's name as code, or a peer's as text."""
    return name if name in PEERS else "`auto`, one click" if name == ONE_CLICK else f"`{name}`"


def format_dice_table(summaries: Summaries) -> str:
    """Tabulate the mean Dice of each method and peer on each set, the best in bold."""
    names, columns = [*SCORED_METHODS, *PEERS], []
    for case_set in PUBLIC:
        column = [summaries.get((case_set, name, ALL), {}) for name in names]
        best = format_statistic(max(column, key=lambda summary: summary.get("dice_mean", 0)), "dice")
        texts = [format_statistic(summary, "dice") for summary in column]
        columns.append(
            [
                (f"**{text}**" if text == best else text)
                + (f" ({n} failed)" if (n := summary.get("failed")) else "")
                for text, summary in zip(texts, column, strict=True)
            ]
        )
    headers = [f"`{case_set}` ({summaries[case_set, 'auto', ALL]['lesions']})" for case_set in PUBLIC]
    return format_markdown_table(
        ["Mean Dice", *headers], zip(map(format_label, names), *columns, strict=True)
    )


def format_headline_table(summaries: Summaries) -> str:
    def get_paper_summary(case_set: str) -> Record:
        return summaries.get((case_set, "guo2014", ALL)) or summaries[case_set, "jha2010", ALL]

    def format_mean_and_median(summary: Record) -> str:
        return f"{summary['dice_mean']:.2f} ({summary['dice_median']:.2f})"

    rows = [
        [
            title,
            str(summaries[case_set, "auto", ALL]["lesions"]),
            *(format_mean_and_median(summaries[case_set, name, ALL]) for name in (ONE_CLICK, "auto")),
            f"{get_paper_summary(case_set)['dice_mean']:.2f}",
            f"{max(summaries[case_set, peer, ALL]['dice_mean'] for peer in PEERS):.2f}",
        ]
        for case_set, title in HEADLINE_SETS.items()
    ]
    headers = ["Dice: mean (median)", "Lesions", "`auto`, one click", "`auto`, click and box"]
    return format_markdown_table(
        [*headers, "The paper's method, with box", "Best stock tool, with box"], rows
    )


def format_auto_table(summaries: Summaries) -> str:
    headers = ["Set", "Prompt", "Dice", "95% interval", "10th percentile", "Surface Dice", "HD95, mm"]
    rows = [
        [
            f"`{case_set}`",
            prompt,
            format_statistic(summary := summaries[case_set, name, ALL], "dice"),
            format_interval(summary),
            format_statistic(summary, "dice", "p10"),
            format_statistic(summary, "surface_dice"),
            format_statistic(summary, "hausdorff95_mm", "median"),
            format_statistic(summary, "volume_error_percent", "median"),
        ]
        for case_set in PUBLIC
        for name, prompt in (("auto", "Click and box"), (ONE_CLICK, "One click"))
    ]
    return format_markdown_table([*headers, "Volume error, %"], rows)


def format_adc_table(summaries: Summaries) -> str:
    rows = [
        [
            format_label(name),
            format_statistic(summary, "abs_adc_error_percent", "median"),
            format_statistic(summary, "adc_error_percent", "median"),
        ]
        for name in SCORED_METHODS
        if (summary := summaries.get(("liver-sim", name, ALL)))
    ]
    return format_markdown_table(["Outline", "Median size of the error, %", "Median error, %"], rows)


def format_guo_table(summaries: Summaries) -> str:
    rows = [
        [
            format_label(name),
            reported,
            " ± ".join(
                format_statistic(summaries["lung-sim", name, ALL], "dice", key) for key in ("mean", "sd")
            ),
            format_interval(summary := summaries["lung-sim", name, ALL]),
            format_statistic(summary, "volume_error_percent", "median"),
            *(format_statistic(summaries[case_set, name, ALL], "dice") for case_set in ("lung", "sarcoma")),
        ]
        for name, reported in GUO_DICE.items()
    ]
    headers = ["Method", "The paper", "`lung-sim`", "95% interval", "Volume error, %", "`lung`", "`sarcoma`"]
    return format_markdown_table(headers, rows)


def format_site_table(summaries: Summaries) -> str:
    sites = [
        group
        for case_set, name, group in summaries
        if (case_set, name) == ("lung-sim", "guo2014") and group != ALL
    ]
    headers = [f"{site.capitalize()} ({summaries['lung-sim', 'guo2014', site]['lesions']})" for site in sites]
    rows = [
        [format_label(name), *(format_statistic(summaries["lung-sim", name, site], "dice") for site in sites)]
        for name in GUO_DICE
    ]
    return format_markdown_table(["Method", *headers], rows)


def format_jha_table(summaries: Summaries) -> str:
    rows = [
        [
            format_label(name),
            *(
                f"{format_statistic(summaries['liver-sim', name, ALL], measure)} ({paper_value})"
                for measure, paper_value in zip(JHA_MEASURES, reported, strict=True)
            ),
            format_interval(summaries["liver-sim", name, ALL]),
            format_statistic(summaries["isles", name, ALL], "dice"),
        ]
        for name, reported in JHA_SCORES.items()
    ]
    return format_markdown_table(
        ["Method", "Dice", "Tanimoto", "TPF", "TNF", "95% interval of Dice", "`isles`, Dice"], rows
    )


def format_variant_table(case_set: str, summaries: Summaries) -> str:
    rows = [
        [
            format_label(name),
            *(
                format_statistic(summaries[case_set, method, ALL], "dice")
                for method in (name, strip_last_setting(name))
            ),
        ]
        for name in PUBLIC[case_set].variants
    ]
    return format_markdown_table(["Changed setting", f"Dice on `{case_set}`", "With the default"], rows)


def strip_last_setting(variant: str) -> str:
    """Return the method of `variant` without its last setting."""
    return variant.rpartition(":")[0]


TABLES = {
    "../README.md": {"headline": format_headline_table},
    "accuracy.md": {"dice": format_dice_table, "auto": format_auto_table, "adc": format_adc_table},
    "methods/guo2014.md": {
        "comparison": format_guo_table,
        "sites": format_site_table,
        "variants": partial(format_variant_table, "lung-sim"),
    },
    "methods/jha2010.md": {
        "comparison": format_jha_table,
        "variants": partial(format_variant_table, "liver-sim"),
    },
}


def check_user_table(table: Path) -> None:
    """Raise `Refusal` if a row lacks what the peers need."""
    for row in read_table(table).rows:
        if row.error or row.prompt.box is None or not row.line.cells.get("truth"):
            raise row.error or Refusal(
                "row-incomplete", "Line {line}: every row needs a box and a truth.", line=row.line.number
            )


@click.command()
@click.argument("table", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--by", metavar="COLUMN", help="Group TABLE's cases by this column too.")
@click.option("--peers-on-pet", is_flag=True, help="Run the peers on the PET's grid for TABLE, not the CT's.")
@click.option("--only", multiple=True, type=click.Choice(list(METHODS)), help="Recompute only this method.")
@click.option("--cache", default=CACHE / "accuracy", type=Path, help="The directory for cached scores.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="How many scans a method works on at once.")
def main(
    table: Path | None, by: str | None, peers_on_pet: bool, only: tuple[str, ...], cache: Path, jobs: int
) -> None:
    """Score methods and peers on the public sets and rewrite the docs, or on TABLE and print the scores."""
    user_set = table and CaseSet(table.name, table.absolute(), peers_on_pet, by and to_column_key(by))
    summaries = {}
    try:
        if user_set:
            check_user_table(user_set.table)
        for case_set in [user_set] if user_set else PUBLIC.values():
            set_summaries = summarise(
                row for rows in compute_scores(case_set, cache, only, jobs).values() for row in rows
            )
            click.echo(f"\n{case_set.name}\n{format_summary_table(set_summaries)}")
            summaries |= {
                (case_set.name, summary["method"], summary["group"]): summary for summary in set_summaries
            }
    except Refusal as refusal:
        raise click.UsageError(str(refusal)) from None
    if not user_set:
        for page, tables in TABLES.items():
            for marker, format_table in tables.items():
                replace_marked_section(DOCS / page, marker, format_table(summaries))


if __name__ == "__main__":
    main()
