"""Circuits that others have published, and hidden Chow-Liu trees on the tables that they were learned from."""
