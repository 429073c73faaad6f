"""In-memory migration from earlier formats. No module outside this package knows those formats."""
