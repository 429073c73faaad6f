"""Scan input: reads DICOM and image files with validated values and geometry, or raises `Refusal`."""

from lesionfield.io.inputs import Candidate, OpenChoice
from lesionfield.io.scans import read_scan

__all__ = ["Candidate", "OpenChoice", "read_scan"]
