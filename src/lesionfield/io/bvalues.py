"""Parsing and validation of b-values from .bval files and options."""

import re
from pathlib import Path

from lesionfield.errors import Refusal
from lesionfield.io.formats import get_image_suffix
from lesionfield.io.limits import MAX_TEXT_BYTES

MAX_B = 100_000.0  # s/mm²

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}")


def read_sidecar_b_values(image_path: Path, volume_count: int) -> tuple[float, ...]:
    """Read `volume_count` b-values from the .bval file with the same stem as `image_path`."""
    stem = image_path.name[: -len(get_image_suffix(image_path) or "")]
    default_path = image_path.with_name(f"{stem}.bval")
    names = {f"{stem}{suffix}".lower() for suffix in (".bval", ".bvals", ".bval.txt")}
    matches = (
        [default_path]
        if default_path.is_file()
        else sorted(p for p in image_path.parent.iterdir() if p.name.lower() in names)
    )
    if not matches:
        raise Refusal(
            "no-b-values",
            "{path} has no {file} beside it. Add that file. Or give <b_values>.",
            path=str(image_path),
            file=default_path.name,
        )
    path = matches[0]
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise Refusal(
                "over-limit",
                "{path} is over the limit of {limit:,} bytes. Give one b-value per volume.",
                path=str(path),
                limit=MAX_TEXT_BYTES,
            )
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal(
            "not-utf8", "{path} is not UTF-8 text. Save it as UTF-8. Or give <b_values>.", path=str(path)
        ) from None
    except OSError as error:
        raise Refusal(
            "unreadable-file",
            "{path} cannot be read: {reason}. Check it. Or give <b_values>.",
            path=str(path),
            reason=error.strerror,
        ) from None
    return parse_b_values(text, volume_count, str(path))


def parse_b_values(text: str, volume_count: int, name: str) -> tuple[float, ...]:
    """Parse `volume_count` b-values from `text`. The count disambiguates decimal commas from delimiters."""
    text = re.sub(r"#.*|[\"'\[\]()]", " ", text)
    text = re.sub(r"(?im)^\s*b[\w -]*[=:]", "", text)  # "b = 0 800"
    lines = [line for line in text.splitlines() if line.strip(" \t,;|")]
    while lines and not _NUMBER.fullmatch(re.split(r"[\s,;|]+", lines[0].strip(" \t,;|"))[0]):
        del lines[0]  # title or column header
    body = "\n".join(lines)

    comma_split_tokens = re.findall(r"[^\s,;|]+", body)
    space_split_tokens = [token.strip(",") for token in re.findall(r"[^\s;|]+", body) if token.strip(",")]
    if invalid_token := next((token for token in comma_split_tokens if not _NUMBER.fullmatch(token)), None):
        raise Refusal(
            "not-a-b-value",
            "{name} contains '{word}', which is not a b-value. Give one number per volume.",
            name=name,
            word=invalid_token[:20],
        )
    tokens = comma_split_tokens if len(comma_split_tokens) == volume_count else space_split_tokens
    if tokens is comma_split_tokens and any(re.match(r"0\d", token) for token in tokens):
        tokens = space_split_tokens  # in "1,000" and "50,00" the comma is not a delimiter
    numbers = [token.replace(",", ".") for token in tokens]
    if len(tokens) != volume_count or not all(map(_NUMBER.fullmatch, numbers)):
        token_count = len(
            space_split_tokens
            if all(map(_NUMBER.fullmatch, numbers)) and len(space_split_tokens) > 1
            else comma_split_tokens
        )
        raise Refusal(
            "b-value-count",
            "{name} has {found} b-values for {count} volumes. Give one number per volume.",
            name=name,
            found=token_count,
            count=volume_count,
        )
    is_padded = all(re.search(r"\.\d{3}$", number) for number in numbers)
    if not is_padded and any(_THOUSANDS.fullmatch(token) and token.endswith("00") for token in tokens):
        raise Refusal(
            "ambiguous-b-value",
            "{name} has a b-value that may contain a thousands separator. Write 1000, not 1,000.",
            name=name,
        )
    return validate_b_values(tuple(map(float, numbers)), volume_count, name)


def validate_b_values(values: tuple[float, ...], volume_count: int, name: str) -> tuple[float, ...]:
    """Return `values` after checking that there are `volume_count` of them and that they can be in s/mm²."""
    if len(values) != volume_count:
        raise Refusal(
            "b-value-count",
            "{name} has {found} b-values for {count} volumes. Give one number per volume.",
            name=name,
            found=len(values),
            count=volume_count,
        )
    if not all(0 <= b <= MAX_B for b in values) or 0 < max(values) < 5:
        raise Refusal(
            "b-value-unit",
            "The b-values of {name} are not in s/mm²: they range from {low:g} to {high:g}. "
            "Give them like 0 400 800.",
            name=name,
            low=min(values),
            high=max(values),
        )
    return values
