import importlib.util
import os
import shutil

import pytest

import lesionfield as lf
from lesionfield import phantoms
from tests.support.viewer import Page, find_chromium, launch_chromium


@pytest.fixture(scope="session")
def lung():
    return phantoms.simulate_lung_pet_ct(size="small", tumours=(phantoms.LUNG_TUMOUR, phantoms.LUNG_NODULE))


@pytest.fixture(scope="session")
def lung_directory(lung, tmp_path_factory):
    return phantoms.write_dicom(lung.scan, tmp_path_factory.mktemp("scan") / "Ann's scan")


@pytest.fixture(scope="session")
def _lung_result(lung, lung_directory, tmp_path_factory):
    requests = [
        lf.Request(f"lesion {n}", lf.Prompt((truth.click,))) for n, truth in enumerate(lung.truths, 1)
    ]
    return lf.segment_many(lf.read(lung_directory), requests).save(tmp_path_factory.mktemp("lung") / "result")


@pytest.fixture
def lung_result(_lung_result, tmp_path):
    """A private copy of a result with both of the lung's tumours."""
    return shutil.copytree(_lung_result, tmp_path / "result")


@pytest.fixture(scope="module")
def browser():
    if not (find_chromium() and importlib.util.find_spec("playwright")):
        (pytest.fail if os.environ.get("LESIONFIELD_CI") else pytest.skip)("needs Chromium and Playwright")
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = Page(browser)
    yield page
    page.context.close()
    assert not page.errors


@pytest.fixture(scope="session")
def liver_visits():
    """A metastasis that responds, and a satellite that does not change until it is gone on the last day."""
    satellite = phantoms.LIVER_SATELLITE
    return [
        phantoms.simulate_liver_dwi(day, tumours=tumours, size="small", day=day)
        for day, tumours in (
            (0, (phantoms.LIVER_METASTASIS, satellite)),
            (11, (phantoms.LIVER_METASTASIS.treated(diameter=0.9, adc=1.3), satellite)),
            (39, (phantoms.LIVER_METASTASIS.treated(diameter=0.75, adc=1.5),)),
        )
    ]


@pytest.fixture(scope="session")
def _liver_project(liver_visits, tmp_path_factory):
    directory = tmp_path_factory.mktemp("liver")
    scans = [
        phantoms.write_dicom(visit.scan, directory / f"scan-{n}") for n, visit in enumerate(liver_visits)
    ]
    lf.segment(lf.read(scans[0]), liver_visits[0].click).save(directory / "baseline")
    lf.follow(directory / "baseline", *scans[1:], out=directory / "course")
    return directory


@pytest.fixture
def liver_course(_liver_project, tmp_path):
    """A private copy of a course that tracks the metastasis. The satellite is left for the test."""
    return shutil.copytree(_liver_project, tmp_path / "project") / "course"
