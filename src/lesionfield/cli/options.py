"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import click


def add_output_options[F: Callable[..., Any]](function: F) -> F:
    """Add `out` and `overwrite`."""
    function = click.option("--overwrite", is_flag=True, help="Replace a different earlier result.")(function)
    return click.option(
        "-o",
        "--out",
        required=True,
        type=click.Path(path_type=Path),
        metavar="OUT",
        help="The output directory.",
    )(function)


def add_export_option[F: Callable[..., Any]](function: F) -> F:
    """Add `export`, a tuple of names."""
    return click.option(
        "--export",
        multiple=True,
        callback=lambda _, __, values: tuple(
            k.strip().lower() for text in values for k in text.split(",") if k.strip()
        ),
        metavar="rtstruct,seg,sr,seg.nrrd",
        help="Also write these DICOM objects, or 3D Slicer's segmentation file.",
    )(function)


def add_rule_options[F: Callable[..., Any]](function: F) -> F:
    """Add `rule` and `min_ml`."""
    function = click.option(
        "--min-ml", type=float, default=3.0, metavar="ML", help="The minimum volume of a lesion. Default: 3."
    )(function)
    return click.option(
        "--rule",
        default="suv4",
        metavar="suv4|suv2.5|percist",
        help="The threshold: SUV 4 (default), SUV 2.5, or 1.5 times the liver's mean plus two SD.",
    )(function)


def add_split_option[F: Callable[..., Any]](function: F) -> F:
    """Add `split`."""
    return click.option("--split", is_flag=True, help="Make a lesion of each connected component of a mask.")(
        function
    )


def _parse_pairs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    for text in values:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} is not NAME=VALUE.")
    return dict(text.split("=", 1) for text in values)


def add_model_option[F: Callable[..., Any]](function: F) -> F:
    """Add `model`: an absolute path, or None."""
    return click.option(
        "--model",
        type=click.Path(exists=True, file_okay=False, resolve_path=True),
        metavar="MODEL",
        help="Outline with the weights that 'adapt' wrote to this directory.",
    )(function)


def add_settings_option[F: Callable[..., Any]](function: F) -> F:
    """Add `settings`, a dictionary of unparsed values that includes `--model`."""

    @functools.wraps(function)
    def merge_model(*args: Any, settings: dict[str, str], model: str | None, **options: Any) -> Any:
        return function(*args, settings=settings | ({"model": model} if model else {}), **options)

    return click.option(
        "--set",
        "settings",
        multiple=True,
        callback=_parse_pairs,
        metavar="NAME=VALUE",
        help="A setting of the method.",
    )(add_model_option(cast(F, merge_model)))


def add_method_options[F: Callable[..., Any]](function: F) -> F:
    """Add `method` and `settings`."""
    return click.option(
        "--method",
        default="auto",
        metavar="NAME",
        help="auto (default), guo2014, jha2010, or a baseline: guo2014-pet, gaussian-mrf, fcm, hmrf-em, "
        "kupinski, snakes, threshold.",
    )(add_settings_option(function))


def add_coordinates_options[F: Callable[..., Any]](function: F) -> F:
    """Add `coordinates`: "lps", "ras" or "voxel"."""
    function = click.option(
        "--voxel",
        "coordinates",
        flag_value="voxel",
        help="Positions are column, row, slice of the PET or DWI.",
    )(function)
    function = click.option(
        "--ras", "coordinates", flag_value="ras", help="Positions are RAS millimetres, as 3D Slicer shows."
    )(function)
    return click.option(
        "--lps",
        "coordinates",
        flag_value="lps",
        default=True,
        help="Positions are LPS millimetres (default).",
    )(function)


def add_planning_options[F: Callable[..., Any]](function: F) -> F:
    """Add `onto`, `series`, `phases` and `add_to`."""
    for name, metavar, text in (
        ("--add-to", "RTSTRUCT", "Add the structures to a copy of this structure set."),
        ("--phases", "N,N,...|none", "A 4-D CT's phases, where they are not recognised."),
        ("--series", "N", "The planning CT's series number, where there are several."),
        ("--onto", "CT", "The planning CT: DICOM, or an image file. Default: the result's images."),
    ):
        function = click.option(name, metavar=metavar, help=text)(function)
    return function


def add_node_options[F: Callable[..., Any]](*, required: bool) -> Callable[[F], F]:
    """Add `to` and `calling_aet`."""
    to_option = click.option(
        "--to", required=required, metavar="AET@HOST:PORT", help="The DICOM node to send to."
    )
    calling_option = click.option(
        "--calling-aet",
        default="LESIONFIELD",
        show_default=True,
        metavar="AET",
        help="This computer's AE title.",
    )
    return lambda function: to_option(calling_option(function))
