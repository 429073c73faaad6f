"""The flags of `auto`. `docs/model-card.md` gives their sensitivity and false alarm rate."""

import itertools

from lesionfield.errors import Message
from lesionfield.model.flags import Flag
from lesionfield.segmentation.auto.search import Ensemble, compute_dice

_MIN_PRESENCE = 0.3
_MIN_MEMBER_DICE = 0.7
_MIN_EXTENT_DICE = 0.65
_MIN_EXPECTED_DICE = 0.63


def compute_flags(ensemble: Ensemble) -> tuple[Message, ...]:
    """Return the flags of a search's result."""
    mean = ensemble.mean
    if mean.lesion.array.max() < 0.5 or mean.presence < _MIN_PRESENCE:
        return (Flag.NO_LESION(),)
    pairs = itertools.combinations([member.mask for member in ensemble.members], 2)
    is_raised = {
        Flag.UNSTEADY: any(compute_dice(*pair) < _MIN_MEMBER_DICE for pair in pairs),
        Flag.UNCLEAR_EXTENT: ensemble.extent_dice < _MIN_EXTENT_DICE,
        Flag.UNCLEAR_EDGE: mean.expected_dice < _MIN_EXPECTED_DICE,
    }
    return tuple(flag() for flag in is_raised if is_raised[flag])
