"""Creates a structure set for a planning system, and serves it for display, download and sending."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lesionfield.errors import Message, Refusal
from lesionfield.model import Result, Scan
from lesionfield.model.roi import Roi
from lesionfield.viewer.display import Display

DIRECTORY_NAME = "structures"


@dataclass(frozen=True, eq=False)
class StructureSet:
    """The output of one run of `structures`.

    Attributes:
        result: The outlines that it was made from.
        numbers: The numbers of the lesions that it includes.
        margins: Each margin's name and size, as typed.
        rois: The structures.
        notes: Warnings and remarks about the set or its structures.
        display: The image that the structures lie on.
        directory: The directory that it was written to.
        files: The content of each file as it was written, by name.
    """

    result: Result
    numbers: Sequence[int]
    margins: Sequence[tuple[str, str]]
    rois: Sequence[Roi]
    notes: Sequence[Message]
    display: Display
    directory: Path
    files: Mapping[str, bytes]
    id: str = field(init=False)
    """A digest of `files`. A page names it in each request, and so gets only the set that it shows."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", hashlib.sha256(b"".join(self.files.values())).hexdigest()[:16])


@dataclass
class Planner:
    """Runs `structures` and `send`. The paths and the node are those that `view` was given, never the page's.

    The attributes are the options of those two commands.
    """

    onto: str | None = None
    series: str | None = None
    phases: str | None = None
    add_to: str | None = None
    to: str | None = None
    calling_aet: str = "LESIONFIELD"
    _latest: StructureSet | None = field(default=None, init=False, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    def find_structures(self, result: Result) -> StructureSet | None:
        """Return the latest structure set, if it was made from `result`."""
        return latest if (latest := self._latest) and latest.result is result else None

    def get_structures(self, result: Result, structures_id: str) -> StructureSet:
        """Return the set `structures_id`. Raises `Refusal` unless it is the latest one of `result`."""
        if (structure_set := self.find_structures(result)) is None:
            raise Refusal("structures-outdated", "The outlines have changed. Make the structures again.")
        if structure_set.id != structures_id:
            raise Refusal(
                "structures-outdated", "Another tab made other structures. Make the structures again."
            )
        return structure_set

    def create_structures(
        self,
        result: Result,
        directory: Path,
        numbers: Sequence[int],
        margins: Sequence[tuple[str, str]],
        display: Display | None = None,
    ) -> StructureSet:
        """Write the structures of the lesions `numbers` below `directory`. `display` is that of `result`."""
        from lesionfield.api.structures import structures

        with self._lock:
            created = structures(
                result,
                out=directory / DIRECTORY_NAME,
                onto=self.onto,
                series=self.series,
                phases=self.phases,
                add_to=self.add_to,
                roi=",".join(f"#{number}" for number in numbers),
                margin=[f"{name}={size}" for name, size in margins],
                overwrite=True,
            )
            self._latest = StructureSet(
                result,
                numbers,
                margins,
                created.rois,
                [*dict.fromkeys([*created.notes, *(flag for roi in created.rois for flag in roi.flags)])],
                Display(Scan(ct=created.image)) if self.onto else display or Display(result.scan),
                directory / DIRECTORY_NAME,
                {path.name: path.read_bytes() for path in created.files},
            )
            return self._latest

    def send_structures(self, result: Result, structures_id: str) -> list[str]:
        """Send the structure set `structures_id` of `result`, and return each file's status."""
        from lesionfield.api.send import send

        if self.to is None:
            raise Refusal("no-node", "No DICOM node was named. Start with <to=AET@HOST:PORT>.")
        with self._lock:
            structure_set = self.get_structures(result, structures_id)
            for name, content in structure_set.files.items():
                if not (path := structure_set.directory / name).is_file() or path.read_bytes() != content:
                    template = "Another program has changed {path}. Make the structures again."
                    raise Refusal("structures-outdated", template, path=str(path))
            responses = send(structure_set.directory, self.to, calling_aet=self.calling_aet)
        return [f"{response.file.name}: stored, {response.meaning}" for response in responses]

    def get_download_prefix(self, structure_set: StructureSet) -> str:
        """Return a description of `structure_set` for the names of its downloads."""
        lesions = "lesion-" + "+".join(map(str, structure_set.numbers))
        margins = (f"{name}-{size.replace(',', 'x')}mm" for name, size in structure_set.margins)
        return "_".join([lesions, *margins, "on-planning-CT" if self.onto else "on-scan"])
