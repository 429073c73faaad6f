"""DICOM exports of one lung tumour on the 600-slice CT, beside rt-utils and dcmqi."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import lesionfield as lf
from benchmarks.timing import Row, get_whole_body_study, time_median
from lesionfield.export import write_exports
from lesionfield.io.labels import read_labels


def run() -> list[Row]:
    directory, click = get_whole_body_study()
    scan = lf.read(directory)
    lesion = lf.segment(scan, click)
    result = lf.Result(scan, (lesion,))
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory)
        write_exports(
            result, ["rtstruct", "seg", "sr"], output_directory
        )  # imports are not timed, on either side

        def time_export(*kinds: str) -> float:
            return time_median(partial(write_exports, result, kinds, output_directory))

        def open_and_export() -> None:
            write_exports(replace(result, scan=lf.read(directory / "ct")), ["rtstruct"], output_directory)

        def open_and_read() -> None:
            read_labels(output_directory / "rtstruct.dcm", lf.read(directory / "ct"))

        rows = [
            Row("RTSTRUCT: open the CT and write", time_median(open_and_export)),
            Row("RTSTRUCT: write, the CT being open", time_export("rtstruct")),
            Row("RTSTRUCT: open the CT and read", time_median(open_and_read)),
        ]
        for index, peer in enumerate(_build_rt_utils_jobs(lesion, directory / "ct", output_directory)):
            rows[index] = replace(rows[index], peer="rt-utils", peer_s=time_median(peer))
        read_seg = Row("SEG: read", time_median(partial(read_labels, output_directory / "seg.dcm", scan)))
        if shutil.which("segimage2itkimage"):
            command = [
                "segimage2itkimage",
                "--inputDICOM",
                output_directory / "seg.dcm",
                "--outputDirectory",
                output_directory,
            ]
            peer_s = time_median(partial(subprocess.run, command, check=True, capture_output=True))
            read_seg = replace(
                read_seg, peer="dcmqi", peer_s=peer_s, note="dcmqi also starts and writes NRRD"
            )
        return [*rows, Row("SEG: write", time_export("seg")), Row("SR: write", time_export("sr")), read_seg]


def _build_rt_utils_jobs(lesion: lf.Lesion, ct: Path, output_directory: Path) -> list[Callable[[], object]]:
    """Return the three RTSTRUCT jobs for `lesion` in rt-utils, if installed. It needs a full-size mask."""
    try:
        from rt_utils import RTStruct, RTStructBuilder, ds_helper
    except ImportError:
        return []
    mask = lesion.mask.mask_on(lesion.scan.grid).transpose(1, 2, 0)
    series = RTStructBuilder.create_new(str(ct)).series_data

    def write(structures: RTStruct) -> None:
        structures.add_roi(mask=mask, name="GTV")
        structures.ds.save_as(output_directory / "peer.dcm")

    return [
        lambda: write(RTStructBuilder.create_new(str(ct))),
        lambda: write(RTStruct(series, ds_helper.create_rtstruct_dataset(series))),
        lambda: RTStructBuilder.create_from(str(ct), str(output_directory / "peer.dcm")).get_roi_mask_by_name(
            "GTV"
        ),
    ]
