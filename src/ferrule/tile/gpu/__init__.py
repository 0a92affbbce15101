"""Lowers a tile program to the threads of a CTA."""
