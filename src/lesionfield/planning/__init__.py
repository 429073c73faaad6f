"""Radiotherapy structures: propagation of lesions to a planning image, target volumes, and their files."""
