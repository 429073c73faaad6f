"""The manifest of an output directory: each written file's content digest, and the digests of its inputs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from lesionfield.storage.json_files import get_relative_path

MANIFEST_FILE = "lesionfield-manifest.json"
FORMAT = 1
UNVERIFIED = ""
"""A digest that matches nothing, for a file whose content or inputs were not recorded."""

FIGURE_DIRECTORY = "figures"  # the only subdirectory whose files its parent's manifest lists
# A copied manifest must not name outer files.
FileName = Annotated[str, Meta(pattern=rf"^({FIGURE_DIRECTORY}/)?(?!\.\.?$)[^/\\:]+$")]


class Aspect(StrEnum):
    """The part of a source that a file depends on."""

    OUTLINES = "outlines"  # a result's scan, and its lesions' names and voxels
    RESULT = "result"  # all of a result, its review included
    COURSE = "course"  # a course's decisions, and the results of all its visits
    PARAMETERS = "parameters"  # a command's other inputs, which only running it again can compare


class Dependency(Struct, frozen=True, omit_defaults=True):
    """One input of a file, with its digest when the file was written.

    Attributes:
        path: The source's directory, relative to the manifest's.
        absolute_path: Where to look if `path` does not exist, as when only the output was moved.
    """

    aspect: Aspect
    digest: str
    path: str = "."
    absolute_path: str | None = None

    @classmethod
    def from_external(cls, aspect: Aspect, digest: str, source: Path, output_directory: Path) -> Self:
        """Describe a dependency of `output_directory` on a `source` directory that can move separately."""
        absolute_path = str(source.resolve())
        return cls(
            aspect, digest, get_relative_path(source, output_directory) or absolute_path, absolute_path
        )

    def locate(self, directory: Path) -> Path:
        """Return the source's directory, given the `directory` of the manifest."""
        path = (directory.resolve() / self.path).resolve()
        return path if path.exists() or self.absolute_path is None else Path(self.absolute_path)


class Entry(Struct):
    """One file. `output` names the kind of output that owns it, since a directory can hold several."""

    output: str
    content: str
    inputs: list[Dependency]


class Manifest(Struct, omit_defaults=True):
    """The entries by file name. `provenance` holds what `batch` made the directory from."""

    format: int
    version: str
    files: dict[FileName, Entry]
    provenance: dict[str, Any] | None = None
