"""The immutable types that all layers share."""

from lesionfield.model.estimate import Curve, Estimate, Step, StepImage
from lesionfield.model.grid import Grid, Point, Window
from lesionfield.model.inputs import Inputs
from lesionfield.model.lesion import (
    DetectionRule,
    Lesion,
    MaskSource,
    NormalUptake,
    Reason,
    Request,
    Result,
    Review,
    Segmentation,
)
from lesionfield.model.measurements import Analysis, Measurements, References, Sphere
from lesionfield.model.modalities import Modality
from lesionfield.model.prompt import PointEdit, Prompt, Stroke
from lesionfield.model.scan import BImage, Scan, SeriesInUse, Study, Uptake
from lesionfield.model.series import Frame, Series
from lesionfield.model.volume import Volume

__all__ = [
    "Analysis",
    "BImage",
    "Curve",
    "DetectionRule",
    "Estimate",
    "Frame",
    "Grid",
    "Inputs",
    "Lesion",
    "MaskSource",
    "Measurements",
    "Modality",
    "NormalUptake",
    "Point",
    "PointEdit",
    "Prompt",
    "Reason",
    "References",
    "Request",
    "Result",
    "Review",
    "Scan",
    "Segmentation",
    "Series",
    "SeriesInUse",
    "Sphere",
    "Step",
    "StepImage",
    "Stroke",
    "Study",
    "Uptake",
    "Volume",
    "Window",
]
