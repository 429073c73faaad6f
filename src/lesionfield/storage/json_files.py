"""Typed JSON records: their digests, encoding, versioned decoding and relative paths."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lesionfield.errors import Refusal
from lesionfield.storage.staging import recover_journal


def to_builtins(value: Any) -> Any:
    """Convert `value`, which may hold records, NumPy scalars and messages, to JSON's types."""
    return msgspec.to_builtins(value, enc_hook=_encode_scalar)


def _encode_scalar(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str):
        return "".join(value)
    raise TypeError(f"Cannot store a value of type {type(value).__name__}.")


def hash_values(*values: object) -> str:
    """Return a digest of `values`, which `to_builtins` must accept."""
    return hashlib.sha256(json.dumps(to_builtins(values), sort_keys=True).encode()).hexdigest()[:32]


def write_json(file: Path, record: object) -> None:
    """Write `record` to `file` as ASCII JSON."""
    file.write_text(json.dumps(to_builtins(record), indent=2, allow_nan=False) + "\n", "utf-8")


def read_json[T](
    file: Path,
    record_type: type[T],
    max_format: int,
    migrate: Callable[[dict[str, Any], Path], dict[str, Any]] = lambda record, _: record,
) -> T:
    """Read `file` as a `record_type`, after `migrate` has brought a format under `max_format` up to date."""
    try:
        recover_journal(file.parent)
        record = json.loads(file.read_bytes())
        if record["format"] > max_format:
            template = "{path} was written by lesionfield {version}. Upgrade to open it."
            raise Refusal("newer-format", template, path=str(file), version=record["version"])
        if record["format"] < max_format:
            record = migrate(record, file.parent)
        return msgspec.convert(record, record_type)
    except Refusal:
        raise
    except OSError as error:
        template = "Cannot read {path}: {cause}. Give a result directory."
        raise Refusal("not-a-result", template, path=str(file), cause=error.strerror) from error
    except (
        msgspec.MsgspecError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        template = "{path} is damaged, or was not written by lesionfield."
        raise Refusal("damaged-record", template, path=str(file)) from error


def get_relative_path(path: str | Path, directory: Path) -> str | None:
    """Return `path` relative to `directory` as a POSIX string, or None across Windows drives."""
    with suppress(ValueError):
        candidates = [
            Path(os.path.relpath(variant, directory.resolve())) for variant in (path, Path(path).resolve())
        ]
        return min(candidates, key=lambda candidate: candidate.parts.count("..")).as_posix()
    return None
