"""The functions of `pcnum` that take inputs. Each is documented where it is written, on arrays."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from pcnum.arithmetic import completion, queries
from pcnum.io.tables import as_arrays, training_arrays
from pcnum.referee import audit as auditing
from pcnum.referee import bounds, choice, narrowest
from pcnum.referee import probe as probing
from pcnum.reference import certified, exact
from pcnum.training import classifier
from pcnum.training import fit as fitting
from pcnum.uncertainty import comparison, moment_probe, moments, monte_carlo, posteriors

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def taking_tables(
    function: Callable[Arguments, Result], read: Callable[..., dict[str, Any]] = as_arrays
) -> Callable[Arguments, Result]:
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
        if "inliers" in given:  # two sets of inputs in place of x
            sets = {name: given[name] for name in ("inliers", "outliers") if given[name] is not None}
            return function(**given | {name: read(given["circuit"], x)["x"] for name, x in sets.items()})  # type: ignore[call-arg]
        masks = {name: given[name] for name in ("observed", "given") if name in given}
        return function(**given | read(given["circuit"], given["x"], **masks))  # type: ignore[call-arg]

    public.__module__ = "pcnum"  # where pickle finds it
    return public


log_likelihood = taking_tables(queries.log_likelihood)
conditional_log_likelihood = taking_tables(queries.conditional_log_likelihood)
layer_values = taking_tables(queries.layer_values)
impute = taking_tables(completion.impute)
most_probable = taking_tables(completion.most_probable)

fit = taking_tables(fitting.fit, training_arrays)
fit_classifier = taking_tables(classifier.fit_classifier, training_arrays)

reference_log_likelihood = taking_tables(exact.reference_log_likelihood)
reference_layers = taking_tables(exact.reference_layers)
certified_log_likelihood = taking_tables(certified.certified_log_likelihood)

probe = taking_tables(probing.probe)
examine = taking_tables(probing.examine)
error_bound = taking_tables(bounds.error_bound)
choose_precision = taking_tables(choice.choose_precision)
fewest_bits = taking_tables(narrowest.fewest_bits)
audit = taking_tables(auditing.audit)

posterior = taking_tables(posteriors.posterior)
tdi_posterior = taking_tables(posteriors.tdi_posterior)
compare_dropout = taking_tables(comparison.compare_dropout)
dropout_posterior = taking_tables(monte_carlo.dropout_posterior)
dropout_moments = taking_tables(moments.dropout_moments)
dropout_samples = taking_tables(monte_carlo.dropout_samples)
monte_carlo_posterior = taking_tables(monte_carlo.monte_carlo_posterior)
probe_moments = taking_tables(moment_probe.probe_moments)
