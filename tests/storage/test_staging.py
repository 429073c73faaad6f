import csv
import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from lesionfield import Refusal
from lesionfield.export.tables import write_table
from lesionfield.storage.staging import open_transaction, recover_journal, stage_output

OLD_FILES = {"result.json": "1", "mask.txt": "old", "extra.txt": "old"}
NEW_FILES = {"result.json": "2", "mask.txt": "new"}


def write_output(output_directory, files, **options):
    with stage_output(output_directory, owned_patterns=("result.json", "*.txt"), **options) as directory:
        for name, text in files.items():
            (directory / name).write_text(text)


def read_contents(output_directory):
    return {path.name: path.is_file() and path.read_text() for path in output_directory.iterdir()}


def test_failed_write_leaves_no_files(tmp_path):
    with (
        pytest.raises(Refusal, match="No space"),
        stage_output(tmp_path / "out", owned_patterns=()) as directory,
    ):
        (directory / "half").write_text("x")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert read_contents(tmp_path) == {}


def test_only_different_output_requires_overwrite(tmp_path):
    write_output(tmp_path, OLD_FILES)
    write_output(tmp_path, OLD_FILES)
    with pytest.raises(Refusal, match="different result"):
        write_output(tmp_path, NEW_FILES)
    assert read_contents(tmp_path) == OLD_FILES


def test_overwrite_deletes_stale_files_and_keeps_user_files(tmp_path):
    write_output(tmp_path, OLD_FILES)
    (tmp_path / "notes.md").write_text("mine")
    write_output(tmp_path, NEW_FILES, overwrite=True)
    assert read_contents(tmp_path) == NEW_FILES | {"notes.md": "mine"}


def test_input_is_never_replaced(tmp_path):
    write_output(tmp_path, OLD_FILES)
    with pytest.raises(Refusal, match="replace the input"):
        write_output(tmp_path, NEW_FILES, overwrite=True, inputs=[tmp_path / "mask.txt"])
    assert read_contents(tmp_path) == OLD_FILES


@contextmanager
def interrupt_after(move_count, monkeypatch):
    """Raise `KeyboardInterrupt` in the block after `move_count` renames; it must attempt more."""
    rename, allowed = Path.replace, iter(range(move_count))

    def interrupting_rename(self, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return rename(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupting_rename)
        patch.setattr(Path, "replace", interrupting_rename)
        yield


@pytest.mark.parametrize("moves", range(7))
def test_interrupted_commit_recovers_to_old_or_new_output(tmp_path, monkeypatch, moves):
    write_output(tmp_path, OLD_FILES)
    with interrupt_after(moves, monkeypatch):
        write_output(tmp_path, NEW_FILES, overwrite=True)
    assert OLD_FILES.items() <= read_contents(tmp_path).items() or not (tmp_path / "result.json").exists()
    recover_journal(tmp_path)
    assert read_contents(tmp_path) == (NEW_FILES if moves else OLD_FILES)


def test_cells_cannot_become_formulas(tmp_path):
    cells = ["=1+1", " @SUM(A1)", "-2+3", "+cmd|x", "\t=1", "-57.4 57.4 -767.5", -1.5, "plain"]
    write_table(tmp_path / "t.csv", [{"=head": cell} for cell in cells])
    with (tmp_path / "t.csv").open(newline="") as file:
        read = [row[0] for row in csv.reader(file)]
    assert read == ["'=head", *("'" + cell for cell in cells[:5]), "-57.4 57.4 -767.5", "-1.5", "plain"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_concurrent_writers_leave_one_complete_output(tmp_path, overwrite):
    def try_write(output_directory, number, barrier):
        barrier.wait(10)
        try:
            with stage_output(
                output_directory, owned_patterns=("result.json", "*.txt"), overwrite=overwrite
            ) as directory:
                for name in ("result.json", "mask.txt", f"{number}.txt"):
                    (directory / name).write_text(str(number))
        except Refusal as refusal:
            assert refusal.code == "different-result"
            return False
        recover_journal(output_directory)
        return True

    for attempt in range(10):
        output_directory = tmp_path / str(attempt)
        if attempt % 2:
            output_directory.mkdir()
        with ThreadPoolExecutor(4) as pool:
            successes = list(
                pool.map(try_write, [output_directory] * 4, range(4), [threading.Barrier(4)] * 4)
            )
        winner = (output_directory / "result.json").read_text()
        assert read_contents(output_directory) == dict.fromkeys(
            ("result.json", "mask.txt", f"{winner}.txt"), winner
        )
        assert successes == [overwrite or str(number) == winner for number in range(4)]
    assert len(read_contents(tmp_path)) == 10


@pytest.mark.parametrize("moves", range(1, 11))
def test_directory_swap_recovers_from_interruption_at_any_move(tmp_path, monkeypatch, moves):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "result.json").write_text(f"old {name}")
        (tmp_path / name / "notes.txt").write_text(name)
    with interrupt_after(moves, monkeypatch), open_transaction(tmp_path) as changes:
        a, b = changes.output_directory / "a", changes.output_directory / "b"
        changes.moves |= {a: b, b: a, a / "result.json": None}
        changes.create_backup(a / "notes.txt", b)
        (changes.staging_directory / "b").mkdir()
        for path in ("b/result.json", "course.json"):
            (changes.staging_directory / path).write_text("new")
    recover_journal(tmp_path / "a")
    assert read_contents(tmp_path) == {"a": False, "b": False, "course.json": "new"}
    assert read_contents(tmp_path / "a") == {"result.json": "old b", "notes.txt": "b"}
    assert read_contents(tmp_path / "b") == {"result.json": "new", "kept-notes.txt": "a"}
