"""`lesionfield demo`."""

from pathlib import Path

import click

from lesionfield.cli.follow import print_course
from lesionfield.cli.printing import print_result

_TITLES = {"lung": "Lung PET/CT", "liver": "Liver diffusion MRI"}


@click.command("demo")
@click.option(
    "-o",
    "--out",
    default="lesionfield-demo",
    show_default=True,
    type=click.Path(path_type=Path),
    metavar="OUT",
    help="The output directory.",
)
@click.option("--overwrite", is_flag=True, help="Replace a different earlier result.")
def command(out: Path, overwrite: bool) -> None:
    """Run the main commands on simulated patients.

    Writes a lung PET/CT and four visits of liver DWI as DICOM, then reads, outlines and follows them.
    """
    click.echo(f"Simulating two patients as DICOM in {out / 'scans'} ...")

    from lesionfield.api.demo import demo

    demo_output = demo(out, overwrite=overwrite)
    for name, result in demo_output.results.items():
        pairs = zip(demo_output.phantoms[name].truths, result.lesions, strict=True)
        scores = " and ".join(f"{truth.dice(lesion.mask):.2f}" for truth, lesion in pairs)
        click.secho(f"\n{_TITLES[name]}, one click per lesion (Dice with the truth: {scores})", bold=True)
        print_result(result, out / name)
    click.secho("\nThe liver patient under therapy", bold=True)
    print_course(demo_output.course, out / "liver-course")
    click.echo(f"\nTo click for yourself: lesionfield view {out / 'lung'}")
