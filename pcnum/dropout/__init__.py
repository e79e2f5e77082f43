"""Dropout as arithmetic on the walk: sampled masks, and their moments in one pass."""
