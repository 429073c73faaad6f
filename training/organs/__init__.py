"""Training of the tissue classifier in `lesionfield.measurement.anatomy`."""
