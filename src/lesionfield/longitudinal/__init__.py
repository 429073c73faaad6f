"""Lesion tracking across visits, and response assessment."""
