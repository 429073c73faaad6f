"""PERCIST on real PETs whose own tumours are scaled in uptake.

`python -m benchmarks.response` rewrites the table in docs/reference/response.md.
"""

import sys
from collections import Counter
from collections.abc import Iterator

import lesionfield as lf
from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from benchmarks.timing import SHARED
from lesionfield.longitudinal.annotations import apply_annotations
from lesionfield.longitudinal.percist import assess_percist
from lesionfield.longitudinal.visit_matching import VisitRegistrar, sort_visits
from lesionfield.model import Volume
from lesionfield.model.course import Course, Visit
from lesionfield.outputs.course_update import retrack_course
from tests.support import treated_bodies as bodies

FACTORS = (0.1, 0.2, 0.35, 0.5, 0.65, 0.85, 1.2, 1.5, 2.0)
BACKGROUND_SUVS = (0.0, 1.5)  # alternating: all uptake is scaled, or only that over the blood pool's
WORKFLOWS = ("`find`, no review", "`find`, reviewed", "One click per tumour, reviewed")


def run_body(name: str) -> Iterator[tuple[str, str]]:
    """Yield each workflow and its outcome (right, withheld or wrong) for every factor on the PET `name`."""
    pet = bodies.read_pet(SHARED / "data/scans", name)
    scan, mask = bodies.make_scan(pet), bodies.find_tumour_mask(pet, name)
    searched = reviewed = lf.find(scan)
    for lesion in searched.lesions:
        if not Volume(pet.grid, mask).mask_on(lesion.mask.grid)[lesion.mask.array].mean() > 0.5:
            reviewed = lf.set_aside(reviewed, lesion.name)
        elif lesion in searched.undecided:
            reviewed = lf.bring_back(reviewed, lesion.name)
    clicks = [lf.Request(f"tumour {centre}", lf.Prompt((centre,))) for centre, _ in bodies.TUMOURS[name]]
    baselines = searched, reviewed, lf.segment_many(scan, clicks)
    for index, factor in enumerate(FACTORS):
        treated = bodies.scale_tumours(pet, mask, factor, BACKGROUND_SUVS[index % 2], seed=index)
        expected = bodies.list_true_categories(pet, treated, mask, searched.references.liver.suv_mean)
        later, registrar = bodies.make_scan(bodies.move_patient(treated)), VisitRegistrar()
        for workflow, baseline in zip(WORKFLOWS, baselines, strict=True):
            visits = sort_visits(Visit("", baseline), [Visit("", lf.Result(later, ()))])
            course = retrack_course(Course(visits), registrar)
            if workflow != WORKFLOWS[0]:
                course = apply_annotations(course, new_lesions=False, normal_uptake={0: "all", 1: "all"})
            verdict = assess_percist(course, course.visits[1])
            outcome = "right" if verdict.category in expected else "wrong" if verdict.category else "withheld"
            print(name, factor, workflow, outcome, verdict.category, verdict.note, sep=" | ", file=sys.stderr)
            yield workflow, outcome


if __name__ == "__main__":
    counts = Counter(pair for name in bodies.TUMOURS for pair in run_body(name))
    rows = [
        [workflow, *(str(counts[workflow, outcome]) for outcome in ("right", "withheld", "wrong"))]
        for workflow in WORKFLOWS
    ]
    print(table := format_markdown_table(("Baseline", "Right", "Withheld", "Wrong"), rows))
    replace_marked_section(DOCS / "reference/response.md", "scaled", table)
