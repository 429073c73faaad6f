"""The worker side of `evaluate`: segment one case, and score it against the truth and the readers."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import fmean

from lesionfield.cohort import outcomes, run_cache
from lesionfield.cohort.outcomes import FLAG_SEPARATOR, NO_LESION, OK, Record, format_redacted
from lesionfield.errors import Refusal
from lesionfield.io.labels import read_structures, unite_structures
from lesionfield.io.labels.mask_resampling import resample_mask
from lesionfield.io.labels.selection import select_structures
from lesionfield.measurement import measure_lesion
from lesionfield.measurement.agreement import (
    Agreement,
    compute_agreement,
    compute_percent_difference,
    compute_percent_error,
)
from lesionfield.measurement.consensus import build_consensus, merge_structures
from lesionfield.model import Grid, Inputs, Lesion, Prompt, Request, Scan, Segmentation, Volume
from lesionfield.model.coordinates import Coordinates
from lesionfield.model.flags import Flag
from lesionfield.reports.overlay import render_lesion_planes
from lesionfield.reports.pages import encode_data_url
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.segmentation.scans import open_scan

CACHE_DIRECTORY = ".evaluate"
MASK_TRIAL = "mask"  # scores the column `mask`
READERS_TRIAL = "readers"  # scores the readers against one another
_PLANE_PIXELS = 160


@dataclass(frozen=True)
class ReferenceMasks:
    """The mask files of one row. Only scoring and rendering read them, never a method.

    Attributes:
        truth: If None, the truth is the consensus of `readers`.
        roi: Selects from `truth`, and from each other file that has several structures.
        mask: An existing outline to score.
        mask_roi: Selects from `mask` and `readers`, instead of `roi`.
    """

    truth: str | None
    roi: str | None
    adc_mm2_s: float | None
    mask: str | None
    mask_roi: str | None
    readers: tuple[str, ...]


@dataclass(frozen=True)
class ScoreJob:
    """A worker's input for one case.

    Attributes:
        inputs: None if the case has only masks.
        trials: The requests that are segmented together, per compared method.
        references: By lesion name.
        output_directory: Caches scores and images, unless it is None.
    """

    case: str
    inputs: Inputs | None
    trials: Mapping[str, tuple[Request, ...]]
    references: Mapping[str, ReferenceMasks]
    coordinates: Coordinates
    tolerance_mm: float
    output_directory: Path | None
    pictures: bool


def get_cache_path(output_directory: Path, case: str, trial: str) -> Path:
    """Return the path of the cache file with the `records` and `pictures` of `case` for `trial`."""
    return output_directory / CACHE_DIRECTORY / "cases" / f"{run_cache.hash_values(case, trial)}.json"


def score_case(job: ScoreJob) -> dict[tuple[str, str], Record | Refusal]:
    """Return the scores of `job` by trial and lesion. The scan and each reference are read at most once."""
    get_scan = cache(lambda: open_scan(job.inputs) if job.inputs else None)
    scorers = {name: _Scorer(job, references, get_scan) for name, references in job.references.items()}
    job_fields = asdict(job) | {"trials": None, "output_directory": None}

    responses: dict[tuple[str, str], Record | Refusal] = {}
    for trial, requests in job.trials.items():
        inputs, entry, input_digest = [job_fields, list(map(asdict, requests))], {}, ""
        failures: dict[str, Refusal] = {}
        if directory := job.output_directory:
            file_stats = run_cache.hash_file_stats(run_cache.collect_paths(inputs), directory)
            input_digest = run_cache.hash_values(
                run_cache.strip_paths(inputs), file_stats, run_cache.hash_program()
            )
            entry = run_cache.read_cache_entry(get_cache_path(directory, job.case, trial))
        if entry.get("asked") != input_digest or len(entry["records"]) < len(requests):
            tasks, failures = _prepare_trial(job, trial, scorers, get_scan())
            entry = {"asked": input_digest, "records": {}, "pictures": {}}
            for name, task in tasks.items():
                try:
                    entry["records"][name] = record = task()
                    entry["pictures"][name] = record.pop("picture", None)
                except Exception as error:
                    failures[name] = outcomes.to_refusal(error)
            if directory:
                run_cache.write_cache_entry(get_cache_path(directory, job.case, trial), entry)
        responses |= {(trial, name): response for name, response in (entry["records"] | failures).items()}
    return responses


def _prepare_trial(
    job: ScoreJob, trial: str, scorers: Mapping[str, _Scorer], scan: Scan | None
) -> tuple[dict[str, Callable[[], Record]], dict[str, Refusal]]:
    """Segment the requests of `trial`, and return each lesion's scoring function or error."""
    requests = job.trials[trial]
    if trial in (MASK_TRIAL, READERS_TRIAL):
        score = _Scorer.score_mask if trial == MASK_TRIAL else _Scorer.score_readers
        return {request.name: partial(score, scorers[request.name]) for request in requests}, {}
    assert scan is not None
    result, failures = outcomes.segment_isolating_failures(
        SegmentationPipeline(scan),
        (outcomes.to_patient_coordinates(scan, request, job.coordinates) for request in requests),
    )
    return {
        lesion.name: partial(scorers[lesion.name].score_lesion, lesion) for lesion in result.lesions
    }, failures


@dataclass
class _Scorer:
    """Scores outlines of one lesion against its `references`."""

    job: ScoreJob
    references: ReferenceMasks
    get_scan: Callable[[], Scan | None]

    @cached_property
    def truth(self) -> Volume:
        if self.references.truth is None:
            return build_consensus(self.readers)
        return self._read_mask(self.references.truth, self.references.roi)

    @cached_property
    def readers(self) -> list[Volume]:
        references = self.references
        return [self._read_mask(path, references.mask_roi, references.roi) for path in references.readers]

    def _read_mask(self, path: str, roi: str | None, fallback_roi: str | None = None) -> Volume:
        structures = read_structures(path)
        selected = select_structures(structures, roi or (fallback_roi if len(structures) > 1 else None))
        scan = self.get_scan()
        return unite_structures(selected, scan) if scan else merge_structures(selected, None, None)

    def score_lesion(self, lesion: Lesion) -> Record:
        """Score the `lesion` that a method segmented."""
        cells = self._describe_lesion(lesion) | {"seconds": round(lesion.outline.seconds, 4)}
        if not lesion.found:
            return cells | {"status": NO_LESION, "error": str(Flag.NO_LESION())}
        return cells | self._score_outline(lesion.mask, lesion.scan.grid)

    def score_mask(self) -> Record:
        """Score the row's existing mask on its own grid. With a scan, measure it there too."""
        references, scan = self.references, self.get_scan()
        assert references.mask is not None
        try:
            mask = self._read_mask(references.mask, references.mask_roi, references.roi)
        except Refusal as error:
            if error.code not in ("empty-mask", "empty-structure"):
                raise
            return {"status": NO_LESION, "error": "The mask is empty."}
        cells = self._score_outline(mask.trimmed(), mask.grid)
        if scan is None:
            return cells
        resampled = resample_mask(mask.trimmed(), scan.grid)
        outline = Segmentation(Volume(resampled.grid, resampled.array.astype("f4")))
        lesion = Lesion(scan, Request("", Prompt()), outline, measure_lesion(scan, resampled))
        return self._describe_lesion(lesion) | cells

    def score_readers(self) -> Record:
        """Return the mean scores over all pairs of readers, and each reader's volume."""
        pairs = [
            compute_agreement(mask.trimmed(), mask.grid, reference, self.job.tolerance_mm)
            for mask, reference in itertools.combinations(self.readers, 2)
        ]
        volumes_ml = " ".join(f"{mask.array.sum() * mask.grid.voxel_ml:.6g}" for mask in self.readers)
        return _average_scores("between_readers", pairs) | {"reader_volumes_ml": volumes_ml}

    def _describe_lesion(self, lesion: Lesion) -> Record:
        """Return the flags, measurements, ADC error and picture of `lesion`."""
        other_flags = [flag for flag in lesion.flags if flag not in lesion.outline.flags]
        cells: Record = {
            "flags": FLAG_SEPARATOR.join(map(format_redacted, lesion.outline.flags)),
            "other_flags": FLAG_SEPARATOR.join(map(format_redacted, other_flags)),
        }
        truth = self.truth  # an unreadable truth fails the row, even if no lesion was found
        if self.job.output_directory and self.job.pictures:
            cells["picture"] = encode_data_url(render_lesion_planes(lesion, _PLANE_PIXELS, truth))
        cells |= lesion.measurements.as_dict() if lesion.found else {}
        if self.references.adc_mm2_s and "adc_mean_mm2_s" in cells:
            error = compute_percent_error(cells["adc_mean_mm2_s"], self.references.adc_mm2_s)
            cells |= {"adc_error_percent": error, "abs_adc_error_percent": abs(error)}
        return cells

    def _score_outline(self, mask: Volume, full_grid: Grid) -> Record:
        with_truth, *with_readers = (
            compute_agreement(mask, full_grid, reference, self.job.tolerance_mm)
            for reference in (self.truth, *self.readers)
        )
        volume_ml, truth_ml = float(mask.array.sum() * mask.grid.voxel_ml), with_truth.truth_volume_ml
        return {
            "status": OK,
            **asdict(with_truth),
            "volume_ml": volume_ml,
            "abs_volume_error_percent": abs(with_truth.volume_error_percent),
            "volume_difference_ml": volume_ml - truth_ml,
            "volume_difference_percent": compute_percent_difference(volume_ml, truth_ml),
            **(_average_scores("with_readers", with_readers) if with_readers else {}),
        }


def _average_scores(prefix: str, pairs: Sequence[Agreement]) -> Record:
    return {
        f"{prefix}_dice": fmean(pair.dice for pair in pairs),
        f"{prefix}_surface_dice": fmean(pair.surface_dice for pair in pairs),
        f"{prefix}_volume_percent": fmean(
            abs(compute_percent_difference(100 + pair.volume_error_percent, 100)) for pair in pairs
        ),
    }
