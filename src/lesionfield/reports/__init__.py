"""Figures, HTML pages and tables."""
