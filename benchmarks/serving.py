"""A further click through `serve` and MONAI Label's client, beside the same click through the API."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from monailabel.client import MONAILabelClient

import lesionfield as lf
from benchmarks.timing import Row, get_whole_body_study, time_median
from lesionfield.io.nifti_writer import write_volume

_SLICE_COUNT = 300
_REPEATS = 7


def run() -> list[Row]:
    study, click = get_whole_body_study()
    ct = lf.read(study).ct
    first = int(np.clip(ct.grid.nearest(click)[0] - _SLICE_COUNT // 2, 0, ct.grid.shape[0] - _SLICE_COUNT))
    command = [sys.executable, "-m", "lesionfield", "serve"]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            path = Path(directory, "ct.nii.gz")
            write_volume(path, ct.crop((slice(first, first + _SLICE_COUNT), *ct.grid.whole[1:])), np.int16)
            client = MONAILabelClient(server.stdout.readline().strip(), directory)
            return _time_clicks(client, path, click)
        finally:
            server.terminate()


def _time_clicks(client: MONAILabelClient, path: Path, click: tuple[float, float, float]) -> list[Row]:
    scan, session_id = lf.read(ct=path), client.create_session(str(path))["session_id"]
    centre = np.array(scan.grid.nearest(click))[::-1]

    def run_server(foreground: list, background: list) -> None:
        client.infer(
            "lesionfield-ct",
            "",
            {"foreground": foreground, "background": background, "result_extension": ".nrrd"},
            session_id=session_id,
        )

    def run_api(foreground: list, background: list) -> None:
        lf.segment(scan, foreground, not_at=background, coordinates="voxel")

    prompts = {
        # Every prompt is new, so the server's cache holds only what a user's earlier clicks would have left.
        "serve: a click on another point": [
            ([np.add(centre, (n, 0, 0)).tolist()], []) for n in range(1, _REPEATS + 1)
        ],
        "serve: a corrective click": [
            ([centre.tolist()], [np.add(centre, (12, n, 0)).tolist()]) for n in range(_REPEATS)
        ],
    }
    rows = []
    for feature, points in prompts.items():
        seconds = []
        for segment in (run_server, run_api):
            segment([centre.tolist()], [])
            remaining = iter(points)
            seconds.append(
                time_median(lambda segment=segment, remaining=remaining: segment(*next(remaining)), _REPEATS)
            )
        rows.append(
            Row(
                feature,
                seconds[0],
                "the API",
                seconds[1],
                f"{seconds[0] / seconds[1]:.2f} times the API's time",
            )
        )
    return rows
