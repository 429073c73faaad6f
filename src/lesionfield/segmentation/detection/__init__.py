"""Whole-body lesion detection on PET: candidate regions, and their classification as normal uptake."""
