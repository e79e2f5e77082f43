"""Run pytest with the GPU kernels in Triton's interpreter: `python gpu_interpret.py test_gpu_kernels.py`.

Triton chooses the interpreter when it is imported, so this takes a process of its own.
"""

import dataclasses
import functools
import os
import sys

import numpy as np
import pytest


def by_names(function):
    """A cache for a function of Triton's types, some of which cannot be hashed."""
    results = {}

    def remembering(*types):
        key = tuple([getattr(each, "name", None) for each in types])
        if key not in results:
            results[key] = function(*types)
        return results[key]

    return remembering


def speed_up(interpreter):
    """Spare the interpreter the work that changes no result, which is most of its time."""
    # For each operation on int32, it tests for overflow in int64, and then drops the verdict.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It builds the same few types again for each operation.
    block = interpreter.tl.block_type
    block.to_ir, block.with_element_ty = by_names(block.to_ir), by_names(block.with_element_ty)
    interpreter._get_np_dtype = by_names(interpreter._get_np_dtype)
    # It patches triton.language anew for every call of a helper.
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

    speed_up(interpreter)
    np.seterr(all="ignore")  # log 0 is meant, and so is whatever happens in a tile's padding
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
