"""`result.json`: the user's decisions and the derived measurements."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from lesionfield.errors import COMMAND_FORMATTER, Message
from lesionfield.model import (
    DetectionRule,
    Inputs,
    Lesion,
    MaskSource,
    NormalUptake,
    Point,
    Prompt,
    Reason,
    References,
    Request,
    Result,
    Review,
    Sphere,
)
from lesionfield.model.prompt import EDIT_FIELDS
from lesionfield.storage.flag_records import build_literal_message, parse_flag, serialise_parameters
from lesionfield.storage.json_files import get_relative_path, hash_values, read_json, to_builtins
from lesionfield.storage.masks import assign_layers
from lesionfield.storage.migration.records import migrate_result
from lesionfield.storage.staging import RESULT_FILE, recover_journal
from lesionfield.version import __version__

FORMAT = 3
_IN_MEMORY = {"in_memory": True}

Number = Annotated[int, Meta(ge=1, lt=2**16)]


class RegionRecord(Struct, kw_only=True, omit_defaults=True):
    """What is stored of both a lesion and normal uptake. docs/reference/result-format.md defines the keys."""

    name: str
    id: str
    method: str
    settings: dict[str, Any]
    prompt: dict[str, Any]
    imported: dict[str, Any] | None = None
    centre_mm: Point | None = None
    flags: list[str]
    flag_codes: list[str]
    flag_parameters: list[dict[str, Any]]
    outline_flags: int

    def __post_init__(self) -> None:
        if not set(self.parse_prompt().order) <= set(EDIT_FIELDS):
            raise ValueError(f"prompt.order must consist of {EDIT_FIELDS}")

    def parse_prompt(self) -> Prompt:
        """Return the stored prompt."""
        return msgspec.convert(self.prompt, Prompt)

    def parse_flags(self) -> tuple[Message, ...]:
        """Return all flags. The first `outline_flags` are the outline's, and the rest are derived."""
        return tuple(map(parse_flag, self.flag_codes, self.flag_parameters, self.flags, strict=False))


class LesionRecord(RegionRecord, kw_only=True):
    """A lesion. `label` is its number, and `digest` is that of its voxels as they were written."""

    tracking_id: str = ""
    label: Number
    layer: int
    digest: str
    model: str | None = None
    seconds: float
    measurements: dict[str, Any]
    signals: list[dict[str, Any]] = []
    undecided: bool = False


class UptakeRecord(RegionRecord, kw_only=True):
    """A region of normal uptake."""

    number: Number
    reason: Reason
    volume_ml: float
    suv_max: float | None


class ScanRecord(Struct, kw_only=True):
    """The scan that a result was made on."""

    kind: str
    fingerprint: str
    scanner: str | None = None
    tracer: str | None = None
    uptake_min: float | None = None


class ResultRecord(Struct, kw_only=True, omit_defaults=True):
    """The contents of `result.json`."""

    format: int
    version: str
    inputs: dict[str, Any]
    relative_paths: dict[str, str]
    scan: ScanRecord
    lesions: list[LesionRecord]
    totals: dict[str, Any]
    search: DetectionRule | None = None
    normal_uptake: list[UptakeRecord] | None = None
    review: Review | None = None
    liver: Sphere | None = None
    blood_pool: Sphere | None = None
    absent_references: dict[str, dict[str, str]] = {}

    @classmethod
    def from_result(cls, result: Result, directory: Path) -> Self:
        """Build the record of `result` for `directory`."""
        scan, references = result.scan, result.references
        relative_paths = {path: get_relative_path(path, directory) for path in list_source_paths(result)}
        uptake_records = list(map(_build_uptake_record, result.normal_uptake))
        record = cls(
            format=FORMAT,
            version=__version__,
            inputs=serialise_inputs(scan.inputs),
            relative_paths={path: relative for path, relative in relative_paths.items() if relative},
            scan=ScanRecord(
                kind=scan.kind,
                fingerprint=scan.fingerprint,
                scanner=scan.study.scanner,
                tracer=scan.uptake.tracer,
                uptake_min=scan.uptake.minutes,
            ),
            lesions=list(
                map(_build_lesion_record, result.lesions, assign_layers(result.lesions), strict=True)
            ),
            totals=result.totals(),
            search=result.search,
            normal_uptake=uptake_records if uptake_records or result.search else None,
            review=result.review,
            liver=references.liver,
            blood_pool=references.blood_pool,
            absent_references={
                name: {"code": reason.code, "text": reason.format_for(COMMAND_FORMATTER)}
                for name, reason in references.absent.items()
            },
        )
        return msgspec.convert(to_builtins(record), cls)  # as it is read back, so that the digests agree

    def compute_digest(self) -> str:
        """Return a digest of the record without its version, timings and input locations."""
        values = to_builtins(self)
        del values["format"], values["version"], values["relative_paths"]
        for region in (*values["lesions"], *values.get("normal_uptake", ())):
            region.pop("seconds", None)
            region.get("imported", {}).pop("path", None)
        values["inputs"] = _replace_paths(values["inputs"], dict.fromkeys(self.relative_paths, ""))
        return hash_values(values)

    def compute_outlines_digest(self) -> str:
        """Return a digest of the scan and of the lesions' names and voxels."""
        return hash_values(self.scan.fingerprint, [(lesion.name, lesion.digest) for lesion in self.lesions])

    def compute_edits_digest(self) -> str:
        """Return a digest of all that a person can correct: outlines, normal uptake and references."""
        uptakes = [(uptake.centre_mm, uptake.reason) for uptake in self.normal_uptake or ()]
        centres = [sphere and sphere.centre_mm for sphere in (self.liver, self.blood_pool)]
        undecided = [lesion.digest for lesion in self.lesions if lesion.undecided]
        return hash_values(self.compute_outlines_digest(), uptakes, centres, *undecided)

    def list_undecided(self) -> list[LesionRecord]:
        """Return the records of `Result.undecided`."""
        return [lesion for lesion in self.lesions if lesion.undecided and self.review != Review.ACCEPTED]

    def parse_references(self) -> References:
        """Return the reference spheres, and the reasons for the absent ones."""
        absent = {name: build_literal_message(**reason) for name, reason in self.absent_references.items()}
        return References(liver=self.liver, blood_pool=self.blood_pool, absent=absent)


@dataclass(frozen=True)
class StoredResult:
    """A result's record and its directory, against which the record's paths are resolved."""

    directory: Path
    record: ResultRecord

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the scan."""
        return self.record.scan.fingerprint

    @cached_property
    def inputs(self) -> tuple[Inputs, ...]:
        """The candidate locations of the scan, the relative one first. Empty for in-memory images."""
        if any(_IN_MEMORY in _as_list(value) for value in self.record.inputs.values()):
            return ()
        candidates = (_replace_paths(self.record.inputs, paths) for paths in (self._relocated_paths, {}))
        return tuple(dict.fromkeys(Inputs(**values) for values in candidates))

    def parse_request(self, region: LesionRecord | UptakeRecord) -> Request:
        """Return the request of `region`, which is one of the record's lesions or normal uptakes."""
        source = (
            MaskSource(**_replace_paths(region.imported, self._relocated_paths)) if region.imported else None
        )
        number = region.label if isinstance(region, LesionRecord) else region.number
        return Request(
            region.name,
            region.parse_prompt(),
            region.method,
            region.settings,
            source,
            region.id,
            number,
            undecided=isinstance(region, LesionRecord) and region.undecided,
        )

    @cached_property
    def _relocated_paths(self) -> dict[str, str]:
        paths = {
            original: os.path.normpath(self.directory.resolve() / relative)
            for original, relative in self.record.relative_paths.items()
        }
        return {original: path for original, path in paths.items() if Path(path).exists()}


def is_result(directory: str | Path) -> bool:
    """Return whether `directory` is a result directory, after completing any interrupted save."""
    recover_journal(Path(directory))
    return (Path(directory) / RESULT_FILE).is_file()


def get_result_directory(path: str | os.PathLike[str]) -> Path:
    """Return the result directory for `path`, which is the directory or its `result.json`."""
    return Path(path).parent if Path(path).name == RESULT_FILE else Path(path)


def read_record(path: Path) -> StoredResult:
    """Read the `result.json` at `path`, which is the file or its directory."""
    file = path / RESULT_FILE if path.is_dir() else path
    return StoredResult(file.parent, read_json(file, ResultRecord, FORMAT, migrate_result))


def list_source_paths(result: Result) -> list[str]:
    """Return the absolute paths of the files and directories that `result` was read from."""
    mask_paths = [lesion.request.imported.path for lesion in result.lesions if lesion.request.imported]
    return list(dict.fromkeys([*list_input_paths(result.scan.inputs), *filter(os.path.isabs, mask_paths)]))


def list_input_paths(inputs: Inputs) -> list[str]:
    """Return the absolute paths among `inputs`."""
    values = (item for value in serialise_inputs(inputs).values() for item in _as_list(value))
    return [value for value in values if isinstance(value, str) and Path(value).is_absolute()]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def serialise_inputs(inputs: Inputs) -> dict[str, Any]:
    """Serialize the fields of `inputs` that are set."""
    values = {field.name: getattr(inputs, field.name) for field in fields(inputs)}
    return {
        name: _to_json_value(value)
        for name, value in values.items()
        if not (value is None or value is False or (isinstance(value, tuple) and not value))
    }


def _to_json_value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_to_json_value(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, str | int | float) else _IN_MEMORY


def _replace_paths(values: Mapping[str, Any], paths: Mapping[str, str]) -> dict[str, Any]:
    """Return `values` with each string that is a key of `paths` replaced, and lists as tuples."""

    def replace_path(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(replace_path, value))
        return paths.get(value, value) if isinstance(value, str) else value

    return {key: replace_path(value) for key, value in values.items()}


def _build_lesion_record(lesion: Lesion, layer: int) -> LesionRecord:
    return LesionRecord(
        **_serialise_region(lesion, lesion.flags),
        tracking_id=lesion.tracking_id,
        label=lesion.number,
        layer=layer,
        digest=lesion.digest,
        model=lesion.outline.model,
        seconds=round(lesion.outline.seconds, 4),
        measurements=lesion.measurements.as_dict(),
        signals=list(map(asdict, lesion.measurements.signals)),
        undecided=lesion.request.undecided,
    )


def _build_uptake_record(uptake: NormalUptake) -> UptakeRecord:
    return UptakeRecord(
        **_serialise_region(uptake, tuple(dict.fromkeys(uptake.outline.flags))),
        number=uptake.number,
        reason=uptake.reason,
        volume_ml=uptake.volume_ml,
        suv_max=uptake.suv_max,
    )


def _serialise_region(region: Lesion | NormalUptake, flags: tuple[Message, ...]) -> dict[str, Any]:
    """Return the fields of `RegionRecord` for `region`. Prompt fields with default values are omitted."""
    request, defaults = region.request, asdict(Prompt())
    source = request.imported
    # An outline without a source file is reloaded from the result's mask, which includes its corrections.
    prompt = asdict(request.prompt) if source is None or source.path else {"b": request.prompt.b}
    return {
        "name": request.name,
        "id": request.tracking_id,
        "method": request.method,
        "settings": dict(request.settings),
        "prompt": to_builtins({key: value for key, value in prompt.items() if value != defaults[key]}),
        "imported": source
        and {key: value for key, value in vars(source).items() if key != "mask" and value is not None},
        "centre_mm": [round(value, 3) + 0.0 for value in region.centre_mm],
        "flags": [flag.format_for(COMMAND_FORMATTER) for flag in flags],
        "flag_codes": [flag.code for flag in flags],
        "flag_parameters": list(map(serialise_parameters, flags)),
        "outline_flags": len(set(region.outline.flags)),
    }
