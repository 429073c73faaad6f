"""`lesionfield compare`."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click


@click.command("compare")
@click.argument("a")
@click.argument("b")
@click.argument("others", nargs=-1, metavar="[C...]")
@click.option(
    "--scan", metavar="INPUT", help="The images' DICOM directory or zip. Default: a result's own, or none."
)
@click.option("--pet", metavar="IMAGE", help="The PET, as an image file or a series number in --scan.")
@click.option("--ct", metavar="IMAGE", help="The CT, likewise.")
@click.option("--dwi", metavar="IMAGE", help="The DWI, likewise.")
@click.option("--adc", metavar="IMAGE", help="The ADC map, likewise.")
@click.option(
    "--roi",
    multiple=True,
    metavar="NAME",
    help="Names or numbers with commas, or 'all'. Once for whichever outline has them, or once for each.",
)
@click.option(
    "--tolerance-mm", default=2.0, show_default=True, metavar="MM", help="The tolerance of the surface Dice."
)
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="PICTURE.PNG",
    help="Default: a new comparison.png, and with --json none.",
)
@click.option("--consensus", metavar="MASK.NII.GZ", help="Write the consensus mask to this file.")
@click.option(
    "--min-readers",
    type=int,
    metavar="N",
    help="The votes that a consensus voxel needs. Default: at least half.",
)
@click.option("--overwrite", is_flag=True, help="Replace a different consensus file.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(a: str, b: str, others: tuple[str, ...], out: Path | None, as_json: bool, **options: Any) -> None:
    """Compare two or more outlines: each pair's Dice, surface Dice and HD95, a consensus and a picture.

    Each is a label image, an RTSTRUCT, a SEG or a result directory. In each pair the later is the reference.
    """
    from lesionfield.api.compare import compare
    from lesionfield.model import Modality
    from lesionfield.segmentation.scans import read

    if images := {modality.key: image for modality in Modality if (image := options.pop(modality.key))}:
        options["scan"] = read(*filter(None, [options["scan"]]), **images)
    if out is None and not as_json:
        names = (Path(f"comparison{f'-{n}' * (n > 1)}.png") for n in itertools.count(1))
        out = next(name for name in names if not name.exists())
    elif out is not None and out.suffix.lower() != ".png":
        out /= "comparison.png"
    scores = compare(a, b, *others, picture=out, **options)
    if as_json:
        click.echo(json.dumps(scores, indent=2))
        return
    click.echo("\n".join(_format_scores(scores, has_consensus=bool(others or options["consensus"]))))
    click.echo(f"See {' and '.join(str(path) for path in (out, options['consensus']) if path)}.")


def _format_scores(scores: dict[str, Any], *, has_consensus: bool) -> Iterator[str]:
    is_pair = len(scores["pairs"]) == 1
    for reader in scores["readers"]:
        line = f"{reader['reader']}: {', '.join(reader['structures'])}, {reader['volume_ml']:.2f} mL"
        yield line + f", Dice with the consensus {reader['consensus_dice']:.3f}" * has_consensus
    for pair in scores["pairs"]:
        (first, second), hd95_mm = pair["pair"], pair["hausdorff95_mm"]
        hd95 = (
            f"absent, since {first} covers no voxel of {second}" if hd95_mm is None else f"{hd95_mm:.1f} mm"
        )
        yield (
            f"{'' if is_pair else f'{first}-{second}: '}Dice {pair['dice']:.3f}, "
            f"surface Dice {pair['surface_dice']:.3f} at {pair['tolerance_mm']:g} mm, "
            f"HD95 {hd95}, centres {pair['centre_distance_mm']:.1f} mm apart"
        )
    if not is_pair:
        yield f"Mean Dice of the {len(scores['pairs'])} pairs: {scores['mean_dice']:.3f}"
    if has_consensus:
        template = "Consensus of at least {min_readers} of {count} outlines: {volume_ml:.2f} mL"
        yield template.format(count=len(scores["readers"]), **scores["consensus"])
