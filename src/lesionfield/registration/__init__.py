"""Rigid registration: PET to CT, CT to CT, between b-images, and between visits."""

from lesionfield.registration.b_images import align_b_images
from lesionfield.registration.correlation import Match, transform_points
from lesionfield.registration.ct_to_ct import match_bodies, match_lesion
from lesionfield.registration.level import DENSITY, SIGNAL
from lesionfield.registration.pet_to_ct import align_pet
from lesionfield.registration.rigid import RegistrationImage, match_globally, match_locally

__all__ = [
    "DENSITY",
    "SIGNAL",
    "Match",
    "RegistrationImage",
    "align_b_images",
    "align_pet",
    "match_bodies",
    "match_globally",
    "match_lesion",
    "match_locally",
    "transform_points",
]
