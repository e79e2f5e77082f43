"""The CPU's fast path, in Numba. A thread takes a subtree and finishes one region at a time, while it is in cache."""
