"""The segmentation methods, and the pipeline steps that they share."""
