"""Small models in many styles. A line that is marked `# fault` is the one to blame, and the others are correct."""

import inspect
import math

import torch
from torch import distributions, nn


def draw(*shape, scale=1.0, seed=0):
    return scale * torch.randn(*shape, generator=torch.Generator("cpu").manual_seed(seed + sum(shape)))


X = (draw(16, 128) > 0).long()
REALS = draw(16, 12)
LOGITS, MIXING = draw(128, 2, 6, scale=2), draw(6)
WEIGHTS = [draw(128 >> depth, 6, 6, scale=3) for depth in range(1, 8)]


def leaves(x):
    return LOGITS.log_softmax(1)[torch.arange(128), x]  # [batch, variables, components]


def tree(layer, x):
    values = leaves(x)
    for logits in WEIGHTS:
        values = layer(values[:, ::2] + values[:, 1::2], logits)
    return values[:, 0, 0]


def mix(values, weights):
    return torch.einsum("bri,roi->bro", values, weights)


def edges(logs, logits):
    return (logs[:, :, None] + logits.log_softmax(2)).logsumexp(3)


def shifted(logs, logits):
    shift = logs.amax(2, keepdim=True)
    scaled = (logs - shift).exp()
    return mix(scaled, logits.softmax(2)).log() + shift


def guarded_shift(logs, logits):
    logs = logs.masked_fill(torch.arange(16)[:, None, None] == 3, -math.inf)
    shift = logs.amax(2, keepdim=True).clamp(min=torch.finfo(logs.dtype).min)
    return mix((logs - shift).exp(), logits.softmax(2)).log() + shift


def harmless_underflow(logs, logits):
    logs = logs - torch.tensor([0, 0, 0, 0, 150.0, 900.0])
    shift = logs.amax(2, keepdim=True)
    return mix((logs - shift).exp(), logits.softmax(2)).log() + shift


def harmless_clamp(logs, logits):
    shift = logs.amax(2, keepdim=True)
    relative = (logs - shift - torch.tensor([0, 0, 0, 0, 0, 200.0])).clamp(min=-80)
    return mix(relative.exp(), logits.softmax(2)).log() + shift


def in_place(logs, logits):
    shift = logs.amax(2, keepdim=True)
    out = torch.empty_like(logs)
    out[:] = mix(logs.sub_(shift).exp_(), logits.softmax(2))
    return out.log_().add_(shift)


def pairwise(logs, logits):
    terms = logs[:, :, None] + logits.log_softmax(2)
    total = terms[..., 0]
    for term in terms.unbind(3)[1:]:
        total = torch.logaddexp(total, term)
    return total


def normalised_float(x):
    values, scale = leaves(x).exp(), 0
    for logits in WEIGHTS:
        values = mix(values[:, ::2] * values[:, 1::2], logits.softmax(2))
        largest = values.amax(2, keepdim=True)
        values, scale = values / largest, scale + largest.log().sum((1, 2))
    return values[:, 0, 0].log() + scale


def running_sum(x):
    total = torch.zeros(16, 6)
    for column in leaves(x).unbind(1):
        total += column
    return (total + MIXING.log_softmax(0)).logsumexp(1)


def torch_mixture(x):
    parts = distributions.Independent(distributions.Normal(draw(6, 12), draw(6, 12).exp()), 1)
    return distributions.MixtureSameFamily(distributions.Categorical(logits=MIXING), parts).log_prob(REALS)


def floored_variance(x):
    variance = nn.functional.softplus(draw(6, 12)) + 1e-4
    logs = -0.5 * ((REALS[:, None] - draw(6, 12, seed=1)) ** 2 / variance + (2 * math.pi * variance).log())
    return (logs.sum(2) + MIXING.log_softmax(0)).logsumexp(1)


def gated(x):
    hidden = (REALS @ draw(12, 32, scale=0.3)).clamp(min=0)
    return (leaves(x).sum(1) + (hidden @ draw(32, 6)).clamp(-3, 3).log_softmax(1)).logsumexp(1)


def near_zero(x):
    return (draw(16, 6).softmax(1).sum(1)).log()


def posterior(x):
    return (20 * draw(16, 6) + leaves(x)[:, :8].sum(1)).softmax(1)


def marginalised(x):
    logs = torch.where(draw(16, 128, 1) > 0, leaves(x), 0.0)
    return (logs.sum(1) + MIXING.log_softmax(0)).logsumexp(1)


def unshifted(logs, logits):
    probabilities = logs.exp()  # fault
    return mix(probabilities, logits.softmax(2)).log()


def epsilon(logs, logits):
    shift = logs.amax((0, 2), keepdim=True)
    sums = mix((logs - shift).exp(), logits.softmax(2))
    guarded = sums + 1e-6  # fault
    return guarded.log() + shift


def floored(logs, logits):
    sums = edges(logs, logits)
    return sums.clamp_min(-60)  # fault


def floored_by_where(logs, logits):
    weights = logits.softmax(2)
    weights = torch.where(weights < 1e-3, 1e-3, weights)  # fault
    return (logs[:, :, None] + weights.log()).logsumexp(3)


def half_weights(logs, logits):
    shift = logs.amax(2, keepdim=True)
    weights = logits.softmax(2)
    weights = weights.half().float()  # fault
    return mix((logs - shift).exp(), weights).log() + shift


def autocast(logs, logits):
    shift = logs.amax(2, keepdim=True)
    scaled, weights = (logs - shift).exp(), logits.softmax(2)
    with torch.autocast(logs.device.type, torch.bfloat16):
        sums = torch.einsum("bri,roi->bro", scaled, weights)  # fault
    return sums.float().log() + shift


def narrow_buffer(logs, logits):
    out = torch.empty(logs.shape, dtype=torch.bfloat16)
    sums = edges(logs, logits)
    out[:] = sums  # fault
    return out.float()


def unguarded_shift(logs, logits):
    logs = logs.masked_fill(torch.arange(16)[:, None, None] == 3, -math.inf)
    shift = logs.amax(2, keepdim=True)
    relative = logs - shift  # fault
    return mix(relative.exp(), logits.softmax(2)).log() + shift


def plain_product(x):
    probabilities = leaves(x).exp().repeat(1, 20, 1)  # beyond float64's range too
    joint = probabilities.prod(1)  # fault
    return (joint @ MIXING.softmax(0)).log()


def naive_softmax(x):
    logs = leaves(x).sum(1)
    weights = (MIXING + 90).exp()  # fault
    weights = weights / weights.sum()
    return (logs + weights.log()).logsumexp(1)


def expanded_square(x):
    data, means = REALS[:, None] + 3000, draw(6, 12) + 3000
    squares = data**2 + means**2
    cross = 2 * data * means
    distances = squares - cross  # fault
    return (-0.5 * distances.sum(2) + MIXING.log_softmax(0)).logsumexp(1)


def complement(x):
    on = torch.sigmoid(draw(12, 6) + 13)
    off = 1 - on  # fault
    logs = torch.where(x[:, :12, None] == 1, on, off).log()
    return (logs.sum(1) + MIXING.log_softmax(0)).logsumexp(1)


def printed_variance(x):
    """Var[P] = Π (Var[N] + E[N]²) - Π E[N]², as the TDI paper prints it."""
    means = leaves(x)[:, :8].exp()
    variances = 1e-6 * means**2
    second = (variances + means**2).prod(1)
    first = (means**2).prod(1)
    return second - first  # fault


def entropy_term(x):
    weights = torch.tensor([0.5, 0.5, 0, 0, 0, 0])
    logs = weights.log()
    terms = weights * logs  # fault
    return leaves(x).sum(1).logsumexp(1) - terms.sum()


def clamped_by_torch(x):
    on = torch.full((12, 6), 1e-12)
    logs = distributions.Bernoulli(probs=on).log_prob(x[:, :12, None].float())  # fault
    return (logs.sum(1) + MIXING.log_softmax(0)).logsumexp(1)


def mask_of_underflow(x):
    joint = leaves(x).sum(1).exp()  # fault
    total = joint.sum(1)
    return torch.where(total > 0, total.log(), -1e4)


CORRECT = [edges, shifted, guarded_shift, harmless_underflow, harmless_clamp, in_place, pairwise, normalised_float]
CORRECT += [running_sum, torch_mixture, floored_variance, gated, near_zero, posterior, marginalised]
FAULTS = {
    unshifted: "underflow",
    epsilon: "guard",
    floored: "guard",
    floored_by_where: "guard",
    half_weights: "narrow",
    autocast: "narrow",
    narrow_buffer: "narrow",
    unguarded_shift: "NaN",
    plain_product: "underflow",
    naive_softmax: "overflow",
    expanded_square: "cancellation",
    complement: "cancellation",
    printed_variance: "cancellation",
    entropy_term: "NaN",
    clamped_by_torch: "guard",
    mask_of_underflow: "underflow",
}


def call(model):
    """The function and its arguments. A model of two arguments is a layer of the tree."""
    return (model, X) if model.__code__.co_argcount == 1 else (tree, model, X)


def fault_line(model):
    lines, start = inspect.getsourcelines(model)
    return start + next(number for number, text in enumerate(lines) if text.rstrip().endswith("# fault"))
