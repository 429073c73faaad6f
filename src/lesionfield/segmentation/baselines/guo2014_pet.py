"""Guo's fuzzy Markov random field on PET alone, which is also what `guo2014` does without a CT."""

from lesionfield.segmentation.guo2014 import PetSettings as Settings
from lesionfield.segmentation.guo2014 import outline_on_pet as outline

__all__ = ["Settings", "outline"]
