"""`lesionfield segment`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lesionfield.cli.options import (
    add_coordinates_options,
    add_export_option,
    add_method_options,
    add_output_options,
)
from lesionfield.cli.printing import save_and_print
from lesionfield.cli.scan_options import add_scan_options

if TYPE_CHECKING:
    from lesionfield.model import Inputs, Request, Result, Scan
    from lesionfield.model.coordinates import Coordinates

_LESION_OPTIONS = ("lesion", "at", "not_at", "box", "tightness", "other_reading")


class _OrderedCommand(click.Command):
    """A command that records the order of its options, since `--lesion` starts the next lesion."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, order = self.make_parser(ctx).parse_args(list(args))
        ctx.meta["order"] = [option.name for option in order if option.name in _LESION_OPTIONS]
        return super().parse_args(ctx, args)


@click.command("segment", cls=_OrderedCommand)
@add_scan_options
@click.option(
    "--at",
    multiple=True,
    metavar="X,Y,Z",
    help="A point inside the lesion. May be repeated. Or 3D Slicer's markups: each label is then a lesion.",
)
@click.option("--not-at", multiple=True, metavar="X,Y,Z", help="A point outside it. May be repeated.")
@click.option(
    "--box", multiple=True, metavar="X0,Y0,Z0,X1,Y1,Z1", help="Two corners of a loose box round it."
)
@click.option("--tightness", multiple=True, type=float, metavar="T", help="From -1 (looser) to 1 (tighter).")
@click.option(
    "--other-reading",
    count=True,
    help="Take the whole where auto took a part, or the part where it took the whole.",
)
@click.option("--lesion", multiple=True, metavar="NAME", help="Starts the next lesion, and names it.")
@click.option("--b", type=float, metavar="B", help="The b-image that was clicked. Default: the highest b.")
@add_coordinates_options
@add_method_options
@click.option("--replay", type=click.Path(path_type=Path), metavar="RESULT", help="Run a result.json again.")
@click.option("--explain", is_flag=True, help="Also draw the method's steps.")
@add_export_option
@add_output_options
@click.pass_context
def command(
    ctx: click.Context,
    inputs: Inputs,
    b: float | None,
    coordinates: Coordinates,
    method: str,
    settings: dict[str, str],
    replay: Path | None,
    explain: bool,
    export: tuple[str, ...],
    out: Path,
    overwrite: bool,
    other_reading: int,
    **per_lesion: tuple[Any, ...],
) -> None:
    """Outline and measure lesions from a click.

    INPUT is a directory of DICOM files, a zip of one, or DICOM files.
    """
    lesions = _group_lesion_options(
        ctx.meta["order"], per_lesion | {"other_reading": (True,) * other_reading}, coordinates
    )
    if replay and (lesions or settings or b is not None or method != "auto"):
        raise click.UsageError("--replay takes its points, method and settings from the result.", ctx)
    if not replay and not lesions:
        raise click.UsageError(
            "Give a point inside the lesion with --at, or find one with 'lesionfield view'.", ctx
        )

    from lesionfield.api.segmentation import segment_many
    from lesionfield.export import check_exportable
    from lesionfield.segmentation.scans import open_scan

    if replay:
        result = _replay_result(replay, inputs)
    else:
        scan = open_scan(inputs)
        check_exportable(scan, export)
        result = segment_many(
            scan,
            [
                _build_request(scan, lesion_options, coordinates, b, method, settings)
                for lesion_options in lesions
            ],
        )
    save_and_print(result, out, export=export, explain=explain, overwrite=overwrite)


def _replay_result(path: Path, inputs: Inputs) -> Result:
    from lesionfield.outputs.result_loading import replay
    from lesionfield.segmentation.scans import open_scan

    return replay(path, None if inputs == type(inputs)() else open_scan(inputs))


def _group_lesion_options(
    order: list[str], values: dict[str, tuple[Any, ...]], coordinates: Coordinates
) -> list[dict[str, list[Any]]]:
    """Split the option `values` into one mapping per lesion, using their command-line `order`."""
    from lesionfield.io.markups import is_markups, read_points

    remaining = {name: iter(option_values) for name, option_values in values.items()}
    lesions: list[dict[str, list[Any]]] = []
    for name in order:
        if name == "lesion" or not lesions:
            lesions.append({key: [] for key in (*_LESION_OPTIONS, "order")})
        lesions[-1][name].append(next(remaining[name]))
        lesions[-1]["order"] += [name] * (name in ("at", "not_at"))
    if len(lesions) == 2 and not lesions[0]["lesion"] and sum(map(len, lesions[1].values())) == 1:
        lesions[0]["lesion"] = lesions.pop()["lesion"]  # a name after the only lesion's points
    if (
        lesions
        and not (first := lesions[0])["lesion"]
        and len(first["at"]) == 1
        and is_markups(first["at"][0])
    ):
        points = read_points(first["at"][0], coordinates)
        lesions[:1] = [first | {"lesion": [label], "at": at} for label, at in points.items()]
    for number, lesion in enumerate(lesions, 1):
        lesion["lesion"] = lesion["lesion"] or [f"lesion {number}"]
        if len(lesion["box"]) > 1 or len(lesion["tightness"]) > 1:
            raise click.UsageError("A lesion takes one --box and one --tightness. --lesion starts the next.")
    return lesions


def _build_request(
    scan: Scan,
    options: dict[str, list[Any]],
    coordinates: Coordinates,
    b: float | None,
    method: str,
    settings: dict[str, str],
) -> Request:
    from lesionfield.io.markups import resolve_box, resolve_points
    from lesionfield.model import Request
    from lesionfield.model.coordinates import parse_prompt

    tightness = next(iter(options["tightness"]), 0.0)
    at, not_at = (
        resolve_points(options["at"], coordinates, options["lesion"][0]),
        resolve_points(options["not_at"], coordinates),
    )
    prompt = parse_prompt(
        scan,
        at,
        not_at,
        resolve_box(options["box"], coordinates),
        coordinates=coordinates,
        b=b,
        tightness=tightness,
    )
    order = list(options["order"])
    if not prompt.at or len(order) != len(prompt.edits):  # a file or one option contained several points
        order = []
    elif order[0] != "at":  # the click comes first
        order.insert(0, order.pop(order.index("at")))
    prompt = replace(prompt, order=tuple(order), other_reading=bool(options["other_reading"]))
    return Request(options["lesion"][0], prompt, method, settings)
