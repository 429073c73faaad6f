"""The server's images: the input's and the uploaded ones, and the results that their saved labels become."""

import itertools
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.formats import get_image_suffix, read_image
from lesionfield.model import MaskSource, Result, Scan, Volume
from lesionfield.model.admission import has_same_voxels
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.server.images import DEFAULT_MODEL, Image, list_input_images, read_upload
from lesionfield.storage.dependencies import compute_source_digest
from lesionfield.storage.manifest import Aspect
from lesionfield.storage.staging import compute_file_digest

MAX_UPLOADS = 32  # the oldest is deleted beyond this
_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")  # the formats that are one file


class Datastore:
    """The images by ID, and the sessions, which are uploads without one. It is not thread-safe.

    Args:
        scan: The server's input, if any.
        temporary_directory: Receives the uploads.
        output_directory: Receives the results.
        export: The exports of each result.
        settings: The settings of `auto`.

    Attributes:
        saved: By image ID, the last saved result and its directory.
    """

    def __init__(
        self,
        scan: Scan | None,
        temporary_directory: Path,
        output_directory: Path,
        export: Sequence[str],
        settings: Mapping[str, Any],
    ) -> None:
        self.temporary_directory, self.settings = temporary_directory, settings
        self._output_directory, self._export = output_directory, export
        self._input_images = list_input_images(scan) if scan else {}
        self.images: dict[str, Image] = dict(self._input_images)
        self.sessions: dict[str, Image] = {}
        self.saved: dict[str, tuple[Result, Path]] = {}
        self._revisions: dict[Path, str] = {}
        self._uploads: list[Image] = []

    def get_image(self, image_id: str, session_id: str = "") -> Image:
        """Return the image of `session_id` or, without one, that of `image_id`."""
        image = self.sessions.get(session_id) if session_id else self.images.get(image_id)
        if image is None:
            template = "The server has no image {name!r}. Upload it again."
            raise Refusal("no-such-image", template, name=session_id or image_id)
        return image

    def store_file(self, file_name: str, content: BinaryIO) -> Path:
        """Copy the uploaded `content` to a temporary file. Only the suffix of `file_name` is used."""
        if (suffix := get_image_suffix(file_name)) not in _SUFFIXES:
            template = "The upload {name!r} is not one of {suffixes}."
            raise Refusal(
                "not-an-image-file", template, name=Path(file_name).name, suffixes=", ".join(_SUFFIXES)
            )
        path = self.temporary_directory / f"{secrets.token_hex(8)}{suffix}"
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
        return path

    def add_upload(self, file_name: str, content: BinaryIO) -> Image:
        """Open an uploaded image. It gets the modality of an earlier image with the same voxels."""
        path = self.store_file(file_name, content)
        try:
            image = Image(read_image(path), path)
        except Refusal:
            path.unlink()
            raise
        earlier = (*self._input_images.values(), *reversed(self._uploads))
        if twin := next(
            (other for other in earlier if other.scan and _is_same_image(other.volume, image.volume)), None
        ):
            if twin.model == DEFAULT_MODEL:
                image.scan = twin.scan
            else:
                image.resolve_scan(twin.model)
        self._uploads.append(image)
        if len(self._uploads) > MAX_UPLOADS:
            self.remove_upload(self._uploads[0])
        return image

    def remove_upload(self, image: Image) -> None:
        """Delete the uploaded `image` and forget its IDs."""
        assert image.upload is not None
        self._uploads.remove(image)
        image.upload.unlink()
        self.images = {key: other for key, other in self.images.items() if other is not image}
        self.sessions = {key: other for key, other in self.sessions.items() if other is not image}

    def save_label(self, image_id: str, label: Path, names: Sequence[str], model: str) -> tuple[Result, Path]:
        """Measure the label file `label` on `image_id`, and save it as a result.

        `names` are those of the values 1, 2 and so on. `model` declares a modality that no click has.
        """
        image = self.get_image(image_id)
        scan, export = image.resolve_scan(model), self._export
        if image.upload and image.model != DEFAULT_MODEL:
            scan = read_upload(self._keep_upload(image.upload), image.model)
            export = [kind for kind in export if kind.endswith(".nrrd")]  # DICOM exports need DICOM images
        previous, directory = self.saved.get(image_id, (None, None))
        if previous and previous.scan.fingerprint != scan.fingerprint:
            previous = directory = None
        result = _measure_label(scan, label, names, previous)
        if directory is None or compute_source_digest(Aspect.RESULT, directory) != self._revisions[directory]:
            directory = self._find_unused_directory(image_id)
        result.save(directory, export=export, overwrite=directory in self._revisions)
        self._revisions[directory] = compute_source_digest(Aspect.RESULT, directory)
        self.saved[image_id] = result, directory
        return result, directory

    def _keep_upload(self, upload: Path) -> Path:
        """Copy `upload` beside the results, which could not be opened again without it."""
        path = (
            self._output_directory / "scans" / f"{compute_file_digest(upload)[:16]}{get_image_suffix(upload)}"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copyfile(upload, path))

    def _find_unused_directory(self, image_id: str) -> Path:
        stem = re.sub(r"[^A-Za-z0-9]+", "-", image_id)[:60].strip("-") or "image"
        paths = (self._output_directory / f"{stem}-{number}" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())


def _is_same_image(first: Volume, second: Volume) -> bool:
    """Return whether `first` and `second` have the same extent and voxels, in any voxel order."""
    first_corners, second_corners = (np.sort(volume.grid.corners(), axis=0) for volume in (first, second))
    return np.allclose(first_corners, second_corners, atol=0.1) and has_same_voxels(first, second)


def _measure_label(scan: Scan, label: Path, names: Sequence[str], previous: Result | None) -> Result:
    """Measure the label file `label`. A lesion keeps the identity of its namesake in `previous`."""
    identities = {lesion.name: lesion.request for lesion in (previous.lesions if previous else ())}
    default_names = {f"lesion {number}": name for number, name in enumerate(names, 1)}
    pipeline, requests = SegmentationPipeline(scan), []
    for request in pipeline.import_requests(label):
        name = default_names.get(request.name, request.name)
        identity = identities.get(name, request)
        requests.append(replace(request, name=name, tracking_id=identity.tracking_id, number=identity.number))
    result = pipeline.run(requests)
    # The label file is temporary, so the result's own mask becomes each outline's source.
    lesions = (
        replace(lesion, request=replace(lesion.request, imported=MaskSource("", "", lesion.membership)))
        for lesion in result.lesions
    )
    return replace(result, lesions=tuple(lesions))
