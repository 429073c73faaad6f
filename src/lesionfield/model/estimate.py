"""The return type of a segmentation method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lesionfield.errors import Message
from lesionfield.model.volume import Volume


@dataclass(frozen=True, eq=False)
class StepImage:
    """An intermediate image of a method, with `outline` as an optional contour overlay."""

    title: str
    image: Volume
    outline: Volume | None = None
    is_labels: bool = False


@dataclass(frozen=True)
class Curve:
    """An intermediate plot of a method."""

    title: str
    x_label: str
    y_label: str
    x: tuple[float, ...]
    y: tuple[float, ...]


Step = StepImage | Curve


@dataclass(frozen=True, eq=False)
class Estimate:
    """A method's output, before the user's corrections are applied.

    Attributes:
        membership: Tumour membership, 0..1, on any grid around the lesion. The boundary is level 0.5.
        flags: Reasons to review the segmentation.
        by_b: The method's mask in each b-image, keyed by `BImage.name`, on crops of the scan's grid.
        steps: Computes the intermediate images and plots on demand.
        model: For a learned method, the digest of its weights.
    """

    membership: Volume
    flags: tuple[Message, ...] = ()
    by_b: Mapping[str, Volume] = field(default_factory=dict)
    steps: Callable[[], Sequence[Step]] = tuple
    model: str | None = None
