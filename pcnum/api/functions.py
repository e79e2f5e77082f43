"""The functions of `pcnum` that take inputs. Each is documented where it is written, on arrays."""

from pcnum.api.edge import taking_tables
from pcnum.arithmetic import completion, queries, sampling
from pcnum.referee import bounds, choice, narrowest
from pcnum.referee import probe as probing
from pcnum.referee.audit import audit as auditing
from pcnum.reference import certified, exact
from pcnum.uncertainty import moment_probe, moments, monte_carlo, posteriors

log_likelihood = taking_tables(queries.log_likelihood)
conditional_log_likelihood = taking_tables(queries.conditional_log_likelihood)
layer_values = taking_tables(queries.layer_values)
impute = taking_tables(sampling.impute)
most_probable = taking_tables(completion.most_probable)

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
dropout_posterior = taking_tables(monte_carlo.dropout_posterior)
dropout_moments = taking_tables(moments.dropout_moments)
dropout_samples = taking_tables(monte_carlo.dropout_samples)
monte_carlo_posterior = taking_tables(monte_carlo.monte_carlo_posterior)
probe_moments = taking_tables(moment_probe.probe_moments)
