"""The fast path on NVIDIA GPUs, in Triton. `driver` is the way in, once `selfcheck` has passed.

Kernels name their compile-time arguments in capitals. The others are pointers and sizes, typed `tl.tensor`.
"""
