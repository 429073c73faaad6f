import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

pytest.importorskip("psutil")

from benchmarks import accuracy, peers, scores
from benchmarks.cases import CaseSet
from lesionfield import phantoms
from lesionfield.io.nifti_writer import write_volume


def test_peers_match_reference_implementation(shared):
    """Atropos is omitted, since it needs its own environment."""
    pytest.importorskip("maxflow")
    command = [sys.executable, "-B", shared / "peers/peers.py", shared / "data/cases", "stroke"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    expected = {words[1]: float(words[3]) for words in map(str.split, lines)}
    renamed = {"ellipsoid": "blind_ellipsoid", "half_of_maximum": "threshold_50"}
    case_set = CaseSet("stroke", shared / "data/cases/stroke/cases.csv")
    for peer in set(peers.PEERS.values()) - {peers.segment_atropos}:
        name = peer.__name__.removeprefix("segment_")
        rows = [scores.score_peer(case_set, peer, *lesion) for lesion in case_set.iter_lesions()]
        assert np.mean([row["dice"] for row in rows]) == pytest.approx(
            expected[renamed.get(name, name)], abs=0.005
        )


def test_user_table_scores_are_cached(tmp_path, monkeypatch):
    lung = phantoms.simulate_lung_pet_ct(size="small")
    write_volume(tmp_path / "pet.nii.gz", lung.scan.pet)
    write_volume(tmp_path / "truth.nii.gz", lung.truth)
    at, box = (" ".join(map(str, np.ravel(points))) for points in (lung.click, lung.box))
    (tmp_path / "cases.csv").write_text(f"case,pet,truth,at,box\na,pet.nii.gz,truth.nii.gz,{at},{box}\n")
    monkeypatch.setattr(peers, "PEERS", {"Otsu": peers.segment_otsu})
    monkeypatch.setattr(scores, "SCORED_METHODS", ("threshold", "fcm", "fcm:use_ct=false"))

    def run(*options):
        arguments = [str(tmp_path / "cases.csv"), "--cache", str(tmp_path / "cache"), *options]
        result = CliRunner().invoke(accuracy.main, arguments, catch_exceptions=False)
        return result.stdout, [line.partition(": ")[2] for line in result.stderr.splitlines()]

    printed, recomputed = run()
    assert recomputed == ["threshold", "fcm", "Otsu"]
    assert run() == (printed, [])
    monkeypatch.setattr(scores, "hash_program", lambda: "changed")
    assert run("--only", "fcm")[1] == ["fcm"]
    assert run()[1] == ["threshold"]
