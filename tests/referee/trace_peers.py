"""The trace on other people's packages. Run this file for the table in docs/trace.md, after `make install-peers`.

A case returns a call of the package, and its true result from a formula of our own. Where the call's tensors require a
gradient, that is what is compared. `fault` is a part of the line at fault, which was found by reading the package.
"""

import math
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath
import torch

import pcnum

WRONG = 1e-3  # an error above this is a fault


def draw(*shape, scale=1.0, seed=0):
    return scale * torch.randn(*shape, generator=torch.Generator("cpu").manual_seed(seed + sum(shape)))


def chain(first, steps):
    """The logarithm of the sum over all paths, in mpmath. `steps` is [time, from, to]."""
    values = [mpmath.exp(log) for log in first.tolist()]
    for step in steps.tolist():
        values = [mpmath.fdot(values, map(mpmath.exp, column)) for column in zip(*step, strict=True)]
    return float(mpmath.log(mpmath.fsum(values)))


def slopes(function, at):
    """Central differences in float64."""
    steps = 1e-5 * torch.eye(at.numel(), dtype=torch.float64).view(-1, *at.shape)
    rises = [float(function(at.detach() + step) - function(at.detach() - step)) for step in steps]
    return torch.tensor(rises, dtype=torch.float64).view(at.shape) / 2e-5


def hmm(transitions, gap, states):
    from pyro.distributions import DiscreteHMM, Normal

    logits, first = torch.tensor(transitions).log(), torch.tensor([1.0, 0, 0]).log()
    means, x = (gap * torch.arange(3.0)).requires_grad_(), gap * torch.tensor(states) + 0.3

    def truth(means):
        return chain(first, logits.double() - 0.5 * (x[:, None, None] - means) ** 2)

    return lambda: DiscreteHMM(first, logits, Normal(means, 1.0)).log_prob(x), slopes(truth, means), means


def fitted_variance(mean):
    from pomegranate.distributions import Normal

    x = mean + draw(1000, 1)
    truth = torch.tensor(statistics.pvariance(x.flatten().tolist()))
    return lambda: Normal(covariance_type="diag").fit(x).covs.data, truth, None


def rat_spn(missing):
    from deeprob.spn.models import GaussianRatSpn

    torch.manual_seed(0)
    model, x = GaussianRatSpn(4, rg_depth=1, random_state=0), draw(1, 4)
    x[0, :missing] = math.nan
    leaves, weights = model.base_layer, model.root_layer.weight.detach().double().log_softmax(1).view(2, 2)

    def truth(means):
        left, right = (-0.5 * (x[0, leaves.mask][:, None] - means) ** 2).nansum(2)
        return (left[:, None] + right + weights).logsumexp((0, 1))

    return lambda: model(x), slopes(truth, leaves.loc), leaves.loc


def crf(offset):
    from torchcrf import CRF

    torch.manual_seed(0)
    model, scores, tags = CRF(3).requires_grad_(False), offset + draw(30, 3), torch.arange(30) % 3
    first, steps = model.start_transitions + scores[0].double(), model.transitions + scores[1:, None].double()
    steps[-1] += model.end_transitions
    truth = first[0] + steps[range(29), tags[:-1], tags[1:]].sum() - chain(first, steps)
    return lambda: model(scores[:, None], tags[:, None], torch.ones(30, 1, dtype=torch.bool)), truth, None


def partition(middle):
    from torch_struct import LinearChain

    steps = draw(5, 3, 3)
    steps[2] += middle
    truth = torch.tensor(chain(torch.zeros(3), steps), dtype=torch.float64)
    return lambda: LinearChain().sum(steps.mT[None]).detach(), truth, None


def tanh_flow(at, dtype=torch.float32):
    from nflows.transforms import Tanh

    truth = torch.tensor(-2 * math.log(math.cosh(at)))
    return lambda: Tanh()(torch.tensor([[at]], dtype=dtype))[1], truth, None


def logit_flow(at):
    from nflows.transforms import Logit

    return lambda: Logit()(torch.tensor([[at]]))[0], torch.tensor(math.log(at / (1 - at))), None


def mixture(score):
    from normflows.distributions import GaussianMixture

    model = GaussianMixture(2, 1, loc=[[0.0], [20.0]], trainable=False).float()
    model.weight_scores[0] = torch.tensor([0, score])
    truth = math.log((math.exp(-200) + math.exp(score)) / (1 + math.exp(score)) / math.sqrt(2 * math.pi))
    return lambda: model.log_prob(torch.tensor([[20.0]])), torch.tensor(truth), None


def beta_binomial(trials):
    from pyro.distributions import BetaBinomial

    truth = torch.tensor(-math.log(trials + 1))  # a flat prior makes each count as likely
    return lambda: BetaBinomial(1.0, 1.0, trials).log_prob(torch.tensor(trials * 0.25)), truth, None


class Case(NamedTuple):
    package: str
    input: str
    make: Callable
    fault: str = ""


DENSE, FORWARDS = [[0.5, 0.25, 0.25]] * 3, [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]
STICKY = [[1, 1e-9, 1e-9], [1e-9, 1, 1e-9], [1e-9, 1e-9, 1]]
CASES = [
    Case("pyro-ppl", "An HMM's gradient", lambda: hmm(DENSE, 1, [0, 0, 1, 1, 2, 2])),
    Case("pyro-ppl", "Left-to-right transitions", lambda: hmm(FORWARDS, 10, [0] * 6 + [1] * 5 + [2] * 5), "xy = "),
    Case("pyro-ppl", "Emissions far apart", lambda: hmm(STICKY, 10, [0, 0, 1, 1]), "x.clamp(min="),
    Case("pyro-ppl", "A beta-binomial of 20 trials", lambda: beta_binomial(20)),
    Case("pyro-ppl", "A million trials", lambda: beta_binomial(10**6), "log_binomial(n, k, tol)"),
    Case("pomegranate", "A fitted variance", lambda: fitted_variance(0)),
    Case("pomegranate", "A mean of 1,000", lambda: fitted_variance(1000), "covs = self._xxw_sum / self._w_sum -"),
    Case("deeprob-kit", "A RAT-SPN's gradient", lambda: rat_spn(0)),
    Case("deeprob-kit", "NaN for a missing value", lambda: rat_spn(1), "distribution.log_prob(x)"),
    Case("pytorch-crf", "A likelihood", lambda: crf(0)),
    Case("pytorch-crf", "Scores near 100,000", lambda: crf(1e5), "numerator - denominator"),
    Case("torch-struct", "A partition function", lambda: partition(0)),
    Case("torch-struct", "No path is possible", lambda: partition(-math.inf), "-1e9"),
    Case("nflows", "`Tanh` at 1", lambda: tanh_flow(1.0)),
    Case("nflows", "`Tanh` at 8", lambda: tanh_flow(8.0), "1 - outputs ** 2"),
    Case("nflows", "`Tanh` at 25, in float64", lambda: tanh_flow(25.0, torch.float64), "1 - outputs ** 2"),
    Case("nflows", "`Logit` at 10⁻⁹", lambda: logit_flow(1e-9), "torch.clamp(inputs"),
    Case("normflows", "A Gaussian mixture", lambda: mixture(-1.0)),
    Case("normflows", "A weight of e⁻¹²⁰", lambda: mixture(-120.0), "torch.softmax(self.weight_scores"),
]


def measure(case):
    """The true error, and the trace's culprit."""
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")  # the packages' own
        call, truth, parameter = case.make()
        found = pcnum.trace(call, backward=parameter is not None)
    result = found.result if parameter is None else torch.autograd.grad(found.result.sum(), parameter)[0]
    return (result.double() - truth).abs().max().item(), found.culprit


def outcome(case, error, culprit):
    if error < WRONG:
        return "A false alarm" if culprit else "Rightly silent"
    if not culprit:
        return "Missed"
    return f"Found: {culprit.symptom}" if case.fault and case.fault in culprit.source else "Another line"


if __name__ == "__main__":
    sys.path.append(str(Path(sys.prefix) / "peers"))
    print("| Package | Input | True error | The trace |\n|---|---|---|---|")
    for case in CASES:
        error, culprit = measure(case)
        print(f"| {case.package} | {case.input} | {error:.2g} | {outcome(case, error, culprit)} |")
