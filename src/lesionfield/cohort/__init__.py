"""Cohort processing: batch segmentation of a case table, review, and evaluation against reference masks."""

from lesionfield.cohort.batch_tables import update_tables
from lesionfield.cohort.batching import batch
from lesionfield.cohort.evaluation import evaluate
from lesionfield.cohort.review import set_review
from lesionfield.cohort.summary import summarise

__all__ = ["batch", "evaluate", "set_review", "summarise", "update_tables"]
