"""The fast path on NVIDIA GPUs, in Triton. `driver` is the way in, once `selfcheck` has passed.

Arithmetic is IEEE float32 with subnormals: no TF32 or tensor cores, correctly rounded division and square root, and
libdevice's exp and log. There are no atomics and sums have a fixed order, so a run should repeat bit for bit on the
same card.

Kernels name their compile-time arguments in capitals. The others are pointers and sizes, typed `tl.tensor`.
"""
