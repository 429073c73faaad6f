"""Files in directories and zips. Zips are read without extraction, so member names never become paths."""

import io
import os
import shutil
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

from lesionfield.errors import Refusal
from lesionfield.io import limits

_IN_MEMORY_BYTES = 8 * 2**20  # a larger member is unpacked once, to a anonymous temporary file


class FileSource:
    """A file on disk.

    Attributes:
        name: Its path, for messages.
        size: In bytes.
    """

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size

    def open(self) -> AbstractContextManager[IO[bytes]]:
        """Open the file at offset 0, for use by one thread."""
        return open(self.name, "rb")  # noqa: PTH123

    def read(self, start: int, count: int) -> bytes:
        """Read up to `count` bytes from offset `start`."""
        with open(self.name, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(start)
            return file.read(count)


class CompressedSource(FileSource):
    """A compressed file that is decompressed on demand."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__(name, size)
        self._temporary_file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def open_stream(self) -> IO[bytes]:
        """Open the decompressed stream at offset 0."""
        raise NotImplementedError

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.size <= _IN_MEMORY_BYTES:
            yield io.BytesIO(self.read(0, self.size))
            return
        with self._lock:
            if self._temporary_file is None:
                self._temporary_file = self.extract_to_temporary_file()
            self._temporary_file.seek(0)
            yield self._temporary_file

    def read(self, start: int, count: int) -> bytes:
        with self.open_stream() as stream:
            stream.seek(start)
            return stream.read(count)

    def extract_to_temporary_file(self) -> IO[bytes]:
        """Extract to an anonymous temporary file, which is closed when this source is garbage-collected."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        with self.open_stream() as stream:
            shutil.copyfileobj(stream, file)
        return file


class _ZipMember(CompressedSource):
    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, parent: FileSource) -> None:
        super().__init__(f"{parent.name}/{entry.filename}", entry.file_size)
        self._archive, self._entry, self._parent = archive, entry, parent

    def open_stream(self) -> IO[bytes]:
        return self._archive.open(self._entry)


class FileFinder:
    """Lists files, and counts them and their unpacked size against the limits."""

    def __init__(self) -> None:
        self._count = self._unpacked_bytes = 0
        self._seen: set[str] = set()

    def find_files(self, paths: Iterable[str]) -> list[FileSource]:
        """Return every file at or under `paths`, with zips replaced by their members."""
        sources: list[FileSource] = []
        for path in paths:
            if Path(path).name.upper() == "DICOMDIR" and Path(path).is_file():
                path = str(Path(path).parent)
            try:
                if Path(path).is_dir():
                    sources += self._walk_directory(path)
                elif Path(path).is_file():
                    sources += self._expand_zip(FileSource(path, Path(path).stat().st_size), is_explicit=True)
                else:
                    raise Refusal(
                        "no-such-path",
                        "{path} does not exist, or is not a file or directory. Check the path.",
                        path=str(path),
                    )
            except OSError as error:
                raise Refusal(
                    "unreadable-file",
                    "{path} cannot be read: {reason}. Check its permissions.",
                    path=str(path),
                    reason=error.strerror,
                ) from None
        return sources

    def _walk_directory(self, root: str) -> Iterator[FileSource]:
        directories = [root]
        while directories:
            directory = directories.pop()
            if (real_path := os.path.realpath(directory)) in self._seen:  # symlink cycle
                continue
            self._seen.add(real_path)
            try:
                with os.scandir(directory) as listing:
                    entries = [entry for entry in listing if self._count_file()]
            except PermissionError:
                if directory == root:
                    raise
                continue  # such as a disc's system directory
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.is_dir():
                    directories.append(entry.path)
                elif entry.is_file():
                    yield from self._expand_zip(FileSource(entry.path, entry.stat().st_size))

    def _expand_zip(
        self, source: FileSource, depth: int = 0, *, is_explicit: bool = False
    ) -> Iterator[FileSource]:
        if not (source.name.lower().endswith(".zip") or (is_explicit and source.read(0, 4) == b"PK\3\4")):
            yield source
            return
        if Path(source.name).name.startswith("._"):  # macOS AppleDouble metadata
            return
        if depth == limits.MAX_ZIP_DEPTH:
            raise Refusal(
                "over-limit",
                "{path} is over the limit of {limit} nested zips. Unpack it.",
                path=source.name,
                limit=depth,
            )
        try:
            archive = zipfile.ZipFile(
                source.extract_to_temporary_file() if isinstance(source, CompressedSource) else source.name
            )
        except Exception as error:  # the exception classes depend on the compression method
            raise Refusal(
                "damaged-file",
                "{path} is a truncated or damaged zip. Copy it again, or remove it.",
                path=source.name,
            ) from error
        entries = [
            entry for entry in archive.infolist() if self._count_file() and not entry.filename.endswith("/")
        ]
        self._count_bytes(sum(entry.file_size for entry in entries), source.name)
        if any(entry.flag_bits & 1 for entry in entries):
            raise Refusal(
                "zip-password", "{path} has a password. Unpack it, and give the directory.", path=source.name
            )
        for entry in sorted(entries, key=lambda entry: entry.filename):
            yield from self._expand_zip(_ZipMember(archive, entry, source), depth + 1)

    def _count_bytes(self, size: int, name: str) -> None:
        self._unpacked_bytes += size
        if self._unpacked_bytes > limits.MAX_UNPACKED_BYTES:
            raise Refusal(
                "over-limit",
                "{name} unpacks to over the limit of {limit:g} GiB. Give only the study to use.",
                name=name,
                limit=limits.MAX_UNPACKED_BYTES / 2**30,
            )

    def _count_file(self) -> bool:
        self._count += 1
        if self._count > limits.MAX_FILES:
            raise Refusal(
                "over-limit",
                "The input is over the limit of {limit:,} files. Give one patient's directory.",
                limit=limits.MAX_FILES,
            )
        return True


class DeflatedSource(CompressedSource):
    """The data set of a file in the deflated transfer syntax."""

    def __init__(self, deflated: FileSource, start: int) -> None:
        self._deflated, self._start = deflated, start
        super().__init__(deflated.name, len(self._inflate_data()))

    def open_stream(self) -> IO[bytes]:
        return io.BytesIO(self._inflate_data())

    def _inflate_data(self) -> bytes:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        data = inflater.decompress(
            self._deflated.read(self._start, self._deflated.size), limits.MAX_DEFLATED_BYTES
        )
        if len(data) == limits.MAX_DEFLATED_BYTES:
            raise Refusal(
                "over-limit",
                "{path} unpacks to over the limit of {limit} MiB for a deflated file. "
                "Export it in another transfer syntax.",
                path=self._deflated.name,
                limit=limits.MAX_DEFLATED_BYTES // 2**20,
            )
        return data
