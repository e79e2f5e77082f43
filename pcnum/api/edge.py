"""One wrapper that lets a function on arrays take files and frames too."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from pcnum.io.tables import as_arrays

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def taking_tables(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, which has the arguments `circuit` and `x`, as `pcnum` offers it. Its signature stays the same."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def public(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        if given["circuit"] is None:  # there are no columns to read a table by, and the function says what it needs
            return function(*arguments, **keywords)
        masks = {name: given[name] for name in ("observed", "given") if name in given}
        return function(**given | as_arrays(given["circuit"], given["x"], **masks))  # type: ignore[call-arg]

    public.__module__ = "pcnum"  # where pickle finds it
    return public
