"""Finding leaves for real numbers that have shrunk onto one value, where the likelihood has no maximum."""

import numpy as np

from pcnum.circuit.notices import warn
from pcnum.training.plan import Plan

_FAR = 10  # standard deviations, beyond which a value has no pull on a leaf
_MOST_NAMED = 8  # variables in one warning


def warn_of_collapse(plan: Plan) -> None:
    """Name the variables on which a trained leaf without a variance range covers a single training value."""
    leaves = plan.circuit.leaves
    at_risk = leaves.can_collapse()
    if not at_risk.any() or not leaves.logits.requires_grad:
        return
    scopes = leaves.scopes.cpu().numpy()
    means, heights = (part.cpu().numpy() for part in leaves.modes(leaves.weights().detach()))
    evidence = plan.evidence
    x = evidence.x.reshape(len(evidence), -1)
    observed = None if evidence.observed is None else evidence.observed.reshape(x.shape)
    found: dict[int, str] = {}
    for (region, place), variable in np.ndenumerate(scopes):
        if variable < 0 or not at_risk[region] or variable in found:
            continue
        rows = plan.train_rows if observed is None else plan.train_rows[observed[plan.train_rows, variable]]
        values = np.unique(x[rows, variable]).astype(np.float64)
        collapse = _narrowest_collapse(values, means[region, place], 1 / (heights[region, place] * np.sqrt(2 * np.pi)))
        if collapse:
            name = f" ({plan.names[variable]!r})" if len(plan.names) == evidence.variables else ""
            found[variable] = f"variable {variable}{name} {collapse}"
    if found:
        named = [found[variable] for variable in sorted(found)[:_MOST_NAMED]]
        if len(found) > len(named):
            named.append(f"{len(found) - len(named)} more variables")
        warn(
            f"{leaves.kind.capitalize()} leaves collapse onto a single value: {'; '.join(named)}. Their variance "
            "shrinks for as long as training goes on, and inflates the likelihood. Drop a constant column, add noise "
            "to repeated values, or give the circuit a variance_range",
        )


def _narrowest_collapse(values: np.ndarray, means: np.ndarray, deviations: np.ndarray) -> str | None:
    """Describe the narrowest component that is far from all the sorted, distinct `values` but one."""
    if len(values) == 0:
        return None
    if len(values) == 1:
        return f"is always {values[0]:g} (standard deviation {deviations.min():.2g})"
    for component in np.argsort(deviations):
        mean, deviation = means[component], deviations[component]
        above = int(np.searchsorted(values, mean))
        neighbours = values[max(0, above - 2) : above + 2]
        nearest, second = neighbours[np.argsort(np.abs(neighbours - mean))[:2]]
        if abs(second - mean) > _FAR * max(deviation, abs(nearest - mean)):
            return f"at {nearest:g} (standard deviation {deviation:.2g})"
    return None
