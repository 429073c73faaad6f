"""The operations shared by the CLI, the viewer and the Python API."""
