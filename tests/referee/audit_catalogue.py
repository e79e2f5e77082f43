"""Correct and faulty implementations of a circuit, and what the audit says of each. They share no code with pcnum.

`python tests/referee/audit_catalogue.py` prints audit_catalogue.md, in about three minutes. A cell has one of the
`MARKS` for each of the `KINDS`. It was written together with the audit, so other faults may fare worse.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

import numpy as np
import scipy.special
import torch

import pcnum

COMPONENTS, CATEGORIES = 3, 4
KINDS = ("dense", "sparse", "wide", "Gaussian")
SETTINGS = {"Both dtypes": (torch.float32, torch.float64), "float32 alone": (torch.float32,)}
MARKS = {"passed": "P", "inconclusive": "?", "failed": "F", "no effect": "-"}


@cache
def problem(kind):
    """A circuit and eight draws from it.

    The dense one has 12 variables and standard normal logits, and the Gaussian one the same sums. The sparse one has
    larger logits and zeros. The wide one has such sums over 96 variables, in products of 24.
    """
    rng = np.random.default_rng(0)
    variables = 96 if kind == "wide" else 12

    def distributions(*shape, zeros):
        logits = rng.standard_normal(shape) * (6 if kind in ("sparse", "wide") else 1)
        dropped = (rng.random(shape) < 0.5) & (logits < logits.max(-1, keepdims=True)) & zeros
        return scipy.special.softmax(np.where(dropped, -np.inf, logits), -1)

    if kind == "Gaussian":
        shape = (variables, COMPONENTS, 1)
        leaves = pcnum.Gaussians(np.arange(variables)[:, None], rng.normal(size=shape), rng.uniform(0.3, 2, shape))
    else:
        leaves = distributions(variables, COMPONENTS, CATEGORIES, zeros=kind == "sparse")
    children = [
        np.arange(variables).reshape(4, -1),
        variables + np.array([[0, 1], [2, 3]]),
        [[variables + 4, variables + 5]],
    ]
    layers = [
        (rows, distributions(len(rows), outputs, COMPONENTS, zeros=kind in ("sparse", "wide")))
        for rows, outputs in zip(children, (COMPONENTS, COMPONENTS, 1), strict=True)
    ]
    circuit = pcnum.Circuit.from_arrays(leaves, layers)
    return circuit, pcnum.sample(circuit, 8)


def cast(array, dtype):
    return torch.tensor(array, dtype=dtype)


def gaussian(x, mean, variance):
    return -((x - mean) ** 2) / (2 * variance) - torch.log(2 * math.pi * variance) / 2


def largest(values):
    return values.amax(-1, keepdim=True).nan_to_num(neginf=0)


def edge_sum(values, matrix):
    return torch.logsumexp(values[:, None] + matrix.log(), 2)


def shifted_sum(values, matrix, log=torch.log, shift=largest):
    return log((values - shift(values)).exp() @ matrix.T) + shift(values)


@dataclass(frozen=True)
class Logs:
    """A candidate that keeps logarithms. Each field is one step, which an entry of the catalogue may replace."""

    circuit: pcnum.Circuit
    read: object = lambda x: x
    weights: object = cast
    density: object = gaussian
    log_leaf: object = torch.log
    product: object = sum
    mix: object = edge_sum
    finish: object = lambda result, x: result

    def leaves(self, x, dtype):
        """[variables, batch, components]"""
        leaves, x = self.circuit.to_arrays()[0], self.read(x)
        if isinstance(leaves, pcnum.Gaussians):
            means, variances = cast(leaves.means, dtype).mT, cast(leaves.variances, dtype).mT
            return self.density(x.T.to(dtype)[..., None], means, variances)
        return self.log_leaf(self.weights(leaves, dtype).mT[torch.arange(len(leaves))[:, None], x.T])

    def regions(self, dtype):
        for children, weights in self.circuit.to_arrays()[1]:
            yield from zip(children, self.weights(weights, dtype), strict=True)

    def __call__(self, x, dtype):
        values = list(self.leaves(x, dtype))
        for children, matrix in self.regions(dtype):
            values.append(self.mix(self.product([values[child] for child in children]), matrix))
        return self.finish(values[-1][:, 0], x)


def logs(**steps):
    return lambda circuit: replace(Logs(circuit), **steps)


def plain(circuit, x, dtype, guard=0):
    steps = Logs(circuit)
    values = list(steps.leaves(x, torch.float64).exp().to(dtype))
    for children, matrix in steps.regions(dtype):
        values.append(math.prod(values[child] for child in children) @ matrix.T)
    return torch.log(values[-1] + guard)


def rescaled(circuit, x, dtype, norm):
    steps = Logs(circuit)
    values = [((leaf - largest(leaf)).exp(), largest(leaf)) for leaf in steps.leaves(x, dtype)]
    for children, matrix in steps.regions(dtype):
        sums = math.prod(values[child][0] for child in children) @ matrix.T
        scale = norm(sums, -1, keepdim=True)
        scale = scale.masked_fill(scale == 0, 1)
        values.append((sums / scale, sum(values[child][1] for child in children) + scale.log()))
    return values[-1][0].log() + values[-1][1]


def with_exponents(circuit, x, dtype):
    """A mantissa and an integer exponent for every value."""
    steps, values = Logs(circuit), []
    for leaf in steps.leaves(x, torch.float64) / math.log(2):
        exponent = leaf.floor().clamp_min(-1e9)
        values.append(((leaf - exponent).exp2().to(dtype), exponent))
    for children, matrix in steps.regions(dtype):
        terms, shifts = torch.frexp(math.prod(values[child][0] for child in children)[:, None] * matrix)
        exponents = (sum(values[child][1] for child in children)[:, None] + shifts).masked_fill(terms == 0, -1e9)
        top = exponents.amax(2)
        values.append(((terms * (exponents - top[..., None]).exp2().to(dtype)).sum(2), top))
    return values[-1][0].double().log() + values[-1][1] * math.log(2)


def with_scipy(values, matrix):
    with np.errstate(divide="ignore"):
        return torch.from_numpy(scipy.special.logsumexp(values.numpy()[:, None] + np.log(matrix.numpy()), 2))


def with_numpy(values, matrix):
    with np.errstate(divide="ignore"):
        return torch.from_numpy(np.logaddexp.reduce(values.numpy()[:, None] + np.log(matrix.numpy()), 2))


def in_base_2(values, matrix):
    terms = values[:, None] / math.log(2) + matrix.log2()
    return reduce(torch.logaddexp2, terms.unbind(2)) * math.log(2)


def multiplied_out(x, mean, variance):
    return (x * mean - x * x / 2 - mean * mean / 2) / variance - torch.log(2 * math.pi * variance) / 2


def with_distributions(x, mean, variance):
    return torch.distributions.Normal(mean, variance.sqrt()).log_prob(x)


def in_chunks(circuit, x, dtype):
    return torch.cat([Logs(circuit)(chunk, dtype) for chunk in x.split(50)])


def always(fixed):
    return lambda circuit: lambda x, dtype: Logs(circuit)(x, fixed)


def whole(function, **options):
    return lambda circuit: partial(function, circuit, **options)


def shifted(**options):
    return logs(mix=partial(shifted_sum, **options))


def rare(x):
    """True where variable 5 has its last category, or is two standard deviations up."""
    return x[:, 5] >= 3


def normalised_after(array, dtype):
    weights = cast(array, dtype)
    return weights / weights.sum(-1, keepdim=True)


def in_float32(function):
    return lambda *tensors: function(*(tensor.float() for tensor in tensors)).to(tensors[0].dtype)


CORRECT = {
    "`torch.logsumexp` over the edges": logs(),
    "SciPy's `logsumexp`": logs(mix=with_scipy),
    "NumPy's `logaddexp.reduce`": logs(mix=with_numpy),
    "Running `logaddexp2`, in base 2": logs(mix=in_base_2),
    "`logcumsumexp`": logs(mix=lambda v, w: (v[:, None] + w.log()).logcumsumexp(2)[..., -1]),
    "Children multiplied in reverse": logs(product=lambda children: sum(children[::-1])),
    "Softmax of logits in the dtype": logs(weights=lambda a, dtype: cast(a, torch.float64).log().to(dtype).softmax(-1)),
    "Weights normalised in the dtype": logs(weights=normalised_after),
    "Gaussians' squares multiplied out": logs(density=multiplied_out),
    "`torch.distributions.Normal`": logs(density=with_distributions),
    "The batch in chunks": whole(in_chunks),
    "Always float64": always(torch.float64),
    "An exponent for each value": whole(with_exponents),
    "One shift a region, by the maximum": shifted(),
    "One shift a region, by `logsumexp`": shifted(shift=lambda v: v.logsumexp(1, True).nan_to_num(neginf=0)),
    "Probabilities scaled by their maximum": whole(rescaled, norm=torch.amax),
    "Probabilities scaled by their sum": whole(rescaled, norm=torch.sum),
    "Plain probabilities": whole(plain),
    "Normalised weights kept in float32": logs(weights=lambda a, dtype: cast(a, torch.float32).to(dtype)),
    "Softmax kept in float32": logs(weights=lambda a, dtype: cast(a, torch.float32).log().softmax(-1).to(dtype)),
}

FAULTS = {
    "`log(sum + 1e-6)`": shifted(log=lambda sums: torch.log(sums + 1e-6)),
    "`log(sum + 1e-12)`": shifted(log=lambda sums: torch.log(sums + 1e-12)),
    "`log(sum + 1e-20)`": shifted(log=lambda sums: torch.log(sums + 1e-20)),
    "`log(p + 1e-30)` at the root": whole(plain, guard=1e-30),
    "1e-8 added to every weight": logs(weights=lambda a, dtype: cast(a + 1e-8, dtype)),
    "Weights below 1e-4 dropped": logs(weights=lambda a, dtype: cast(a * (a >= 1e-4), dtype)),
    "Results clamped at −20": logs(finish=lambda result, x: result.clamp_min(-20)),
    "Sums clamped at the smallest normal number": shifted(log=lambda s: s.clamp_min(torch.finfo(s.dtype).tiny).log()),
    "Log-weights clamped at −30": logs(mix=lambda v, w: (v[:, None] + w.log().clamp_min(-30)).logsumexp(2)),
    "−∞ below −60": logs(finish=lambda result, x: result.masked_fill(result < -60, -math.inf)),
    "One shift for the whole batch": shifted(shift=lambda values: largest(values.flatten())),
    "−1e30 for −∞": logs(finish=lambda result, x: result.nan_to_num(neginf=-1e30)),
    "A shift that may be −∞": shifted(shift=lambda values: values.amax(1, keepdim=True)),
    "The dtype ignored": always(torch.float32),
    "Sums always in float32": logs(mix=in_float32(edge_sum)),
    "Weights kept in float16": logs(weights=lambda a, dtype: cast(a, torch.float16).to(dtype)),
    "Products rounded to bfloat16": logs(product=lambda c: sum(c).bfloat16().to(c[0].dtype)),
    "A maximum for each sum": logs(mix=lambda v, w: (v[:, None] + w.log()).amax(2)),
    "The last term left out of each sum": logs(mix=lambda v, w: edge_sum(v[:, :-1], w[:, :-1])),
    "Children after the second left out": logs(product=lambda children: sum(children[:2])),
    "Square matrices transposed": logs(mix=lambda v, w: edge_sum(v, w.T if len(w) > 1 else w)),
    "Softmax taken twice": logs(weights=lambda a, dtype: cast(a, dtype).softmax(-1)),
    "The shift not added back": logs(mix=lambda v, w: shifted_sum(v, w) - largest(v)),
    "Two variables swapped": logs(read=lambda x: x[:, [1, 0, *range(2, x.shape[1])]]),
    "One variable clipped at 2": logs(read=lambda x: torch.where(torch.arange(x.shape[1]) == 5, x.clamp_max(2), x)),
    "50 nats lost on a rare value": logs(finish=lambda result, x: result - 50 * rare(x)),
    "−∞ on a rare value": logs(finish=lambda result, x: result.masked_fill(rare(x), -math.inf)),
    "Every result 0.001 too high": logs(finish=lambda result, x: result + 1e-3),
    "Logarithms to base 2": logs(finish=lambda result, x: result / math.log(2)),
    "The results sorted": logs(finish=lambda result, x: result.sort().values),
    "σ² taken for σ": logs(density=lambda x, mean, variance: gaussian(x, mean, variance**2)),
    "1e-6 added to each variance": logs(density=lambda x, mean, variance: gaussian(x, mean, variance + 1e-6)),
}


@dataclass(frozen=True)
class Result:
    """An audit's outcome, and the candidate's largest error in nats on any input that the audit gave it."""

    outcome: str
    error: float


def audited(make, kind, dtypes, faulty=False):
    """A fault has "no effect" if it passed, and every result has the same bits as in the code without the fault."""
    circuit, x = problem(kind)
    candidate, calls = make(circuit), []

    def watched(x, dtype):
        calls.append((x, dtype, candidate(x, dtype)))
        return calls[-1][2]

    outcome = pcnum.audit(watched, circuit, x, dtypes=dtypes).outcome
    if faulty and outcome == "passed":
        for twin in (Logs(circuit), shifted()(circuit), whole(plain)(circuit)):
            if all(torch.equal(twin(x, dtype), result) for x, dtype, result in calls):
                outcome = "no effect"
    values = torch.cat([result.flatten().double() for _, _, result in calls])
    right = Logs(circuit)(torch.cat([x for x, _, _ in calls]), torch.float64)
    errors = torch.where(values == right, 0, values - right).abs().nan_to_num(math.inf, math.inf)
    return Result(outcome, float(errors.max()))


def table(title, catalogue):
    """A row for each entry, with a mark for each kind of circuit. The last rows sum up."""
    lines, columns = [f"| {title} | {' | '.join(SETTINGS)} |", "|---|---|---|"], {setting: [] for setting in SETTINGS}

    def add(name, cells):
        lines.append(f"| {name} | {' | '.join(cells)} |")

    for name, make in catalogue.items():
        for setting, dtypes in SETTINGS.items():
            columns[setting] += [audited(make, kind, dtypes, catalogue is FAULTS) for kind in KINDS]
        marks = ([MARKS[result.outcome] for result in column[-len(KINDS) :]] for column in columns.values())
        add(name, (f"`{' '.join(cell)}`" for cell in marks))
    for outcome in MARKS:
        counts = [sum(result.outcome == outcome for result in column) for column in columns.values()]
        if outcome != "no effect" or any(counts):
            add(f"**{outcome.capitalize()}**", map(str, counts))
    passed = ([result.error for result in column if result.outcome == "passed"] for column in columns.values())
    add("**Largest error that passed, in nats**", (f"{max(errors, default=0):.1e}" for errors in passed))
    return "\n".join(lines)


if __name__ == "__main__":
    print(table("Correct style", CORRECT), table("Fault", FAULTS), sep="\n\n")
