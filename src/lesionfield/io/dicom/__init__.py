"""DICOM input. Layers, lowest first: sources, headers, files, slices, series catalogue, volumes."""
