"""After any sequence of edits, reviews, renames and commands on a cohort, no output is both stale and usable.

The oracle reads the masks and records itself, and does not use the manifest.
"""

import json
import random
from contextlib import suppress

import nibabel
import numpy as np
import pytest

import lesionfield as lf
from tests.support.cohorts import read_rows
from tests.support.consistency import NODE, change_lesion, write_cohort_table
from tests.support.courses import edit_mask, widen_label

STEP_COUNT = 14


def read_state(directory):
    """Return the name, mask volume and verdict of the one lesion in `directory`."""
    image, record = (
        nibabel.load(directory / "mask.nii.gz"),
        json.loads((directory / "result.json").read_bytes()),
    )
    volume_ml = np.count_nonzero(image.dataobj) * np.prod(image.header.get_zooms()) / 1000
    return record["lesions"][0]["name"], pytest.approx(volume_ml, abs=0.06), record.get("review", "")


class Study:
    def __init__(self, directory, scans, rng):
        self.table, self.rng = write_cohort_table(directory, scans), rng
        self.output_directory, self.plan = directory / "out", directory / "plan"
        self.course = self.output_directory / "p-course"
        self.cases = {"before": self.output_directory / "before", "after": self.course / "visit-1"}
        self.reviewed_volumes, self.planned_state = {}, None
        self.run_batch("before")

    def run_batch(self, _):
        lf.batch(self.table, self.output_directory, jobs=1)

    def correct(self, case):
        change_lesion(self.cases[case], settings={"percent": self.rng.choice([25, 35, 45, 55])})

    def edit_elsewhere(self, case):
        edit_mask(self.cases[case], widen_label)
        if case == "before" and self.planned_state:
            self.check_structures()
        self.rng.choice([self.refresh, self.follow, self.update_tables, self.run_batch])(case)

    def rename(self, _):
        change_lesion(self.cases["before"], name=f"name {self.rng.randrange(100)}")

    def review(self, case):
        lf.set_review(self.output_directory, case, self.rng.choice(["accepted", "rejected", None]))
        self.reviewed_volumes[case] = read_state(self.cases[case])[1].expected

    def refresh(self, case):
        lf.refresh(self.cases[case])

    def follow(self, _):
        lf.update_course(self.course)

    def update_tables(self, _):
        lf.update_tables(self.output_directory)

    def make_structures(self, _):
        name, volume_ml, review = read_state(self.cases["before"])
        if review != "rejected":
            lf.structures(self.cases["before"], out=self.plan, overwrite=True)
            self.planned_state = name, volume_ml.expected

    def check_structures(self):
        name, volume_ml, review = read_state(self.cases["before"])
        is_usable = False
        with suppress(lf.Refusal):
            is_usable = lf.send(self.plan, NODE) == []
        assert is_usable == (self.planned_state == (name, volume_ml) and review != "rejected")

    def check_outputs(self):
        states = {case: read_state(directory) for case, directory in self.cases.items()}
        for case, (_, volume_ml, review) in states.items():
            assert not review or self.reviewed_volumes[case] == volume_ml
            if (report := self.cases[case] / "report.html").exists():
                assert ("accepted" in report.read_text("utf-8")) == (review == "accepted")
        if (table := self.output_directory / "results.csv").exists():
            rows = [row for row in read_rows(table) if row["status"] != "removed"]
            assert {
                row["case"]: (row["lesion"], float(row["volume_ml"]), row["review"]) for row in rows
            } == states
        is_rejected = any(review == "rejected" for *_, review in states.values())
        for table in (self.course / "course.csv", self.output_directory / "courses.csv"):
            if table.exists():
                rows = read_rows(table)
                assert [(row["lesion"], float(row["volume_ml"])) for row in rows] == [
                    state[:2] for state in states.values()
                ]
                assert bool(rows[1].get("volume_change_percent")) != is_rejected
        if self.planned_state:
            self.check_structures()


@pytest.mark.parametrize("seed", range(3))
def test_no_output_is_stale_and_usable(scans, tmp_path, sent_files, seed):
    study = Study(tmp_path, scans, rng := random.Random(seed))
    operations = [
        *(study.correct, study.edit_elsewhere, study.rename, study.review, study.review),
        *(study.refresh, study.follow, study.update_tables, study.run_batch, study.make_structures),
    ]
    study.make_structures("before")
    for operation in [*rng.choices(operations, k=STEP_COUNT), study.update_tables]:
        operation(case := rng.choice(list(study.cases)))
        print(operation.__name__, case)
        study.check_outputs()
    assert (study.output_directory / "results.csv").exists() and (study.course / "course.csv").exists()
