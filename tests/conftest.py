import os
from pathlib import Path

import pytest

# As in the command. Idle BLAS threads spin, which takes a quarter of the CPU time from the other worker.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The directory of public test data and peers beside the checkout."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the public test data in ../shared")
    return SHARED


def pytest_collection_modifyitems(items):
    """Start with the slowest files, so that the workers finish together."""
    prefixes = ("tests/cohort/test_interruptions", "tests/test_docs", "tests/viewer", "tests/cli")
    items.sort(
        key=lambda item: next(
            (n for n, path in enumerate(prefixes) if item.nodeid.startswith(path)), len(prefixes)
        )
    )
