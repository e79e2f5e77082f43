"""Run pytest with the GPU kernels in Triton's interpreter: `python gpu_interpret.py test_gpu_kernels.py`.

Triton chooses the interpreter when it is imported, so this takes a process of its own.
"""

import functools
import os
import sys

import numpy as np
import pytest


def patch_once(interpreter):
    """The interpreter patches triton.language anew for every call of a helper, which is most of its time."""
    patch = interpreter._patch_lang

    @functools.cache
    def for_good(function):
        scope = patch(function)
        scope.restore = lambda: None
        return scope

    interpreter._patch_lang = for_good


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from triton.runtime import interpreter

    patch_once(interpreter)
    np.seterr(all="ignore")  # log 0 is meant, and so is whatever happens in a tile's padding
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
