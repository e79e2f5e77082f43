"""The five schemes, against enumeration and against their own algorithms carried out one number at a time."""

import math
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
import torch
from circuits import (
    SCHEMES,
    all_states,
    assert_within,
    each,
    each_dtype,
    each_path,
    each_scheme,
    exact_joint,
    logs,
    nearest,
    random_arrays,
    random_circuit,
    tolerance,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import pcnum
from pcnum.arithmetic.plain import PlainEvaluator
from pcnum.arithmetic.schemes import Exact
from pcnum.arithmetic.walk import parts

small_circuits = st.builds(
    random_circuit,
    st.integers(0, 10**6),
    variables=st.integers(1, 5),
    components=st.integers(1, 3),
    categories=st.integers(1, 3),
    zeros=st.sampled_from([0, 0.3]),
    heads=st.integers(1, 2),
    ragged=st.booleans(),
)


def check_against_enumeration(circuit, device):
    x = all_states(circuit)
    expected = logs(exact_joint(circuit)).reshape(len(x), -1)
    p = np.exp(expected)
    for dtype in pcnum.DTYPES:
        # Below the normal range a rounding is off by up to half the smallest number, and moves p by no more. Every
        # weight is rounded, and so is the term that it makes.
        info = torch.finfo(dtype)
        absolute = sum(parameter.numel() for parameter in circuit.parameters()) * info.tiny * info.eps
        for scheme in SCHEMES:
            allowed = np.expm1(tolerance(circuit, scheme, dtype, expected)) * p + absolute
            for path in ("plain", "auto") if dtype == torch.float32 else ("auto",):
                log_p = pcnum.log_likelihood(circuit, x, scheme, dtype, path=path, device=device).detach().cpu()
                assert log_p.dtype == torch.float64
                assert log_p.shape == ((len(x),) if circuit.heads == 1 else (len(x), circuit.heads))
                log_p = log_p.reshape(p.shape)
                assert_within(log_p.exp(), p, allowed)
                assert_within(log_p.exp().sum(0), np.ones(circuit.heads), allowed.sum(0))
                assert (log_p[p == 0] == -math.inf).all()


@settings(max_examples=50)
@given(small_circuits)
def test_every_scheme_and_dtype_agrees_with_enumeration_and_has_mass_1(circuit):
    check_against_enumeration(circuit, "cpu")


@pytest.mark.cuda
@settings(max_examples=10)
@given(small_circuits)
def test_every_scheme_and_dtype_agrees_with_enumeration_on_cuda(circuit):
    check_against_enumeration(circuit, "cuda")


@each_path
@each_scheme
def test_three_way_merges_keep_the_mass_at_1(scheme, path):
    circuit = pcnum.Circuit.random(pcnum.image_tree(3, 5), 4, 2)
    log_p = pcnum.log_likelihood(circuit, all_states(circuit), scheme, path=path).detach().numpy()
    assert abs(np.exp(log_p).sum() - 1) <= tolerance(circuit, scheme, torch.float32, log_p).max()


@pytest.mark.parametrize("seed", range(4))
@each("dtype", [torch.float64, torch.float32])
def test_edge_log_sum_exp_is_right_over_any_range(seed, dtype):
    circuit, scheme = random_circuit(seed, variables=4, components=3, categories=2, spread=200), pcnum.EdgeLogSumExp()
    expected = logs(exact_joint(circuit)).ravel()
    assert expected.min() < -200
    log_p = pcnum.log_likelihood(circuit, all_states(circuit), scheme, dtype)
    assert_within(log_p, expected, tolerance(circuit, scheme, dtype, expected))


class Scalar:
    """Each algorithm on Python floats, with every operation done exactly and then rounded. A value is (vector, scale).

    Only exp and log are torch's, since no standard fixes their last bit.
    """

    def __init__(self, dtype):
        self.dtype = dtype
        self.accumulator = torch.float64 if dtype == torch.float64 else torch.float32

    def round(self, value):
        return nearest(Fraction(value), self.dtype) if math.isfinite(value) else value

    def add(self, a, b):
        return self.round(Fraction(a) + Fraction(b) if math.isfinite(a + b) else a + b)

    def multiply(self, a, b):
        return self.round(Fraction(a) * Fraction(b))

    def call(self, function, value):
        return function(torch.tensor(value, dtype=self.dtype)).item()

    def dot(self, weights, vector):
        exact = sum(Fraction(self.round(w)) * Fraction(p) for w, p in zip(weights, vector, strict=True))
        return self.round(nearest(exact, self.accumulator))

    def layers(self, circuit, state):
        leaves, layers = circuit.to_arrays()
        regions = [self.leaf(leaves[variable, :, category].tolist()) for variable, category in enumerate(state)]
        for children, weights in layers:
            for row, matrix in zip(children, weights.tolist(), strict=True):
                regions.append(self.sum(matrix, *reduce(self.product, [regions[child] for child in row[row >= 0]])))
        return regions


class ScalarLinear(Scalar):
    def rescale(self, vector, scale):
        return vector, None

    def leaf(self, probabilities):
        return self.rescale(list(map(self.round, probabilities)), 0)

    def product(self, a, b):
        return list(map(self.multiply, a[0], b[0])), None

    def sum(self, matrix, vector, scale):
        return self.rescale([self.dot(row, vector) for row in matrix], scale)


class ScalarNoFlo(ScalarLinear):
    def rescale(self, vector, beta):
        gamma = max(vector) or 1
        return [self.round(Fraction(p) / Fraction(gamma)) for p in vector], self.add(beta, self.call(torch.log, gamma))

    def product(self, a, b):
        return super().product(a, b)[0], self.add(a[1], b[1])


class ScalarPowerOfTwo(ScalarLinear):
    def rescale(self, vector, exponent):
        power = math.frexp(max(vector) or 1)[1] - 1
        return [self.round(math.ldexp(p, -power)) for p in vector], exponent + power

    def product(self, a, b):
        return self.rescale(super().product(a, b)[0], a[1] + b[1])


class ScalarLogSumExp(Scalar):
    def leaf(self, probabilities):
        return [self.call(torch.log, self.round(p)) for p in probabilities], None

    def product(self, a, b):
        return list(map(self.add, a[0], b[0])), None

    def shifted_sum(self, weights, terms):
        alpha = max(terms) if max(terms) > -math.inf else 0
        total = self.dot(weights, [self.call(torch.exp, self.add(term, -alpha)) for term in terms])
        return self.add(self.call(torch.log, total), alpha)

    def sum(self, matrix, vector, scale):
        return [self.shifted_sum(row, vector) for row in matrix], None


class ScalarEdgeLogSumExp(ScalarLogSumExp):
    def leaf(self, probabilities):
        return list(map(self.round, torch.tensor(probabilities, dtype=torch.float64).log().tolist())), None

    def sum(self, matrix, vector, scale):
        return [self.shifted_sum([1, 1], list(map(self.add, self.leaf(row)[0], vector))) for row in matrix], None


@each_dtype
@each("scheme", SCHEMES[:-1])  # ExtendedRange is held to Linear's bits below
def test_each_scheme_follows_its_algorithm_to_the_bit(scheme, dtype):
    """With two exact terms, a dot product has one rounding, in whatever order and with or without fused operations.

    Products of 16-bit numbers are exact in the accumulator. The wider dtypes get weights that are powers of two.
    """
    versions = (ScalarLinear, ScalarLogSumExp, ScalarEdgeLogSumExp, ScalarNoFlo, ScalarPowerOfTwo)
    scalar = dict(zip(map(type, pcnum.SCHEMES), versions, strict=True))[type(scheme)](dtype)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        leaves, layers = random_arrays(seed, variables=9, components=2, categories=3, zeros=0.05 * seed, spread=2)
        if dtype.itemsize > 2 and not scheme.per_edge:
            rows = np.array([[0.5, 0.5], [1, 0], [0, 1]])
            layers = [(children, rows[rng.choice(3, w.shape[:2], p=[0.6, 0.2, 0.2])]) for children, w in layers]
        circuit, x = pcnum.Circuit.from_arrays(leaves, layers), rng.integers(3, size=(4, 9))
        values = pcnum.layer_values(circuit, x, scheme, dtype=dtype, path="plain")
        vectors, *scales = (torch.cat(part).tolist() for part in zip(*map(parts, values[:-1]), strict=True))
        root, *root_scales = (part.tolist() for part in parts(values[-1]))
        for row, state in enumerate(x):
            expected_vectors, expected_scales = zip(*scalar.layers(circuit, state), strict=True)
            assert [region[row] for region in vectors + root] == list(expected_vectors)
            if scales:
                assert [region[row][0] for region in scales[0] + root_scales[0]] == list(expected_scales)


@each("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_extended_range_has_the_bits_of_linear_where_that_does_not_underflow(dtype):
    circuit = random_circuit(0, variables=9, components=2, categories=3, zeros=0.1)
    x = pcnum.sample(circuit, 5)
    ours, linear = (pcnum.layer_values(circuit, x, s, dtype=dtype) for s in (pcnum.ExtendedRange(), pcnum.Linear()))
    for (mantissa, exponent), expected in zip(ours, linear, strict=True):
        assert torch.equal(mantissa.double() * exponent[..., 0].exp2(), expected.double())
        assert ((mantissa == 0) | ((mantissa >= 1) & (mantissa < 2))).all()


@pytest.mark.parametrize(("dtype", "n"), [(torch.float64, 64), (torch.float32, 16)])
def test_a_compensated_sum_is_as_good_as_one_rounding(dtype, n):
    u = torch.finfo(dtype).eps / 2
    generator = torch.Generator().manual_seed(0)
    weights = (3 * torch.randn(1, 16, n, generator=generator, dtype=torch.float64)).softmax(-1).to(dtype)
    scheme = pcnum.PowerOfTwo()
    value = scheme.leaf(1 + torch.rand(1, 16, n, generator=generator, dtype=dtype))
    result = scheme.weighted_sum(weights, value)
    exact = np.frompyfunc(Fraction, 1, 1)
    expected = exact(value.mantissa.double().numpy()) @ exact(weights.mT.double().numpy())
    actual = exact(result.mantissa.double().numpy()) * exact(result.exponent.double().exp2().numpy())
    # The sum is at least 1. Its low part is below (2n + 2) sqrt(2u), and has the n + 1 roundings of a plain sum.
    low_error = (n + 1) * u * (2 * n + 2) * math.sqrt(2 * u)
    assert np.abs(actual / expected - 1).max() <= u + low_error


@each_path
@each_dtype
@each_scheme
def test_every_stored_value_has_the_dtype_asked_for(scheme, dtype, path):
    circuit = random_circuit(2, variables=7, components=3, categories=2, ragged=True)
    values = pcnum.layer_values(
        circuit, all_states(circuit)[:5], scheme, dtype=dtype, observed=np.arange(7) > 1, path=path
    )
    assert [parts(value)[0].shape for value in values] == [
        (len(t.logits), 5, t.logits.shape[2]) for t in circuit.tables
    ]
    for value in values:
        vector, *scale = parts(value)
        assert vector.dtype == dtype
        exponents = {pcnum.PowerOfTwo: torch.int32, pcnum.ExtendedRange: torch.float64}
        assert all(part.dtype == exponents.get(type(scheme), dtype) for part in scale)
        assert scheme.read(value).dtype == torch.float64


@each_dtype
@each("scheme", SCHEMES[:-1])  # ExtendedRange holds its exponents in float64
def test_no_operation_of_the_walk_leaves_the_dtype(scheme, dtype):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            tensors = result if isinstance(result, tuple | list) else [result]
            seen.update(tensor.dtype for tensor in tensors if tensor.is_floating_point())
            return result

    evaluator = PlainEvaluator(random_circuit(2, variables=7, components=3, categories=2), scheme, dtype)
    walk = evaluator.values(torch.tensor([[0, 1, 2, 0, 1, 2, 0]], dtype=torch.int32))
    next(walk)  # the leaves, which come from float64 weights
    with Watch():
        list(walk)
    leaves, *layers = evaluator.stored
    assert seen == {table.dtype for table in (*leaves, *layers)} == {dtype}


@each_dtype
@each_scheme
def test_encode_rounds_the_truth(scheme, dtype):
    power = -5 if scheme == pcnum.Linear() else -3000
    fraction = torch.tensor([[[1.1, 1.7, 0], [0, 0, 0]]], dtype=torch.float64)
    exponent = torch.tensor([[[power, power - 3, 0], [0, 0, 0]]])
    log = fraction.log() + exponent.double() * math.log(2)
    value = scheme.encode(Exact(fraction, exponent, log), dtype)
    assert parts(value)[0].dtype == dtype
    size = 0 if isinstance(scheme, pcnum.Linear | pcnum.PowerOfTwo) else 3 - power
    assert_within(scheme.read(value), log.numpy(), (1 + size) * torch.finfo(dtype).eps / 2 - 4 * power * 2.0**-53)


class SquareRoot(pcnum.Scheme):
    """A scheme as a user would write it: hold the square root of each probability."""

    def leaf(self, stored):
        return stored.sqrt()

    def product(self, children):
        return math.prod(children)

    def weighted_sum(self, weights, value):
        return (value.square() @ weights.mT).sqrt()

    def read(self, value):
        return 2 * pcnum.log(value.double())


@each_path
def test_a_users_scheme_evaluates_and_trains_like_ours(path):
    circuit = random_circuit(3, variables=5, components=2, categories=2).float()
    x = all_states(circuit)
    expected = logs(exact_joint(circuit)).ravel()
    allowed = 2 * tolerance(circuit, pcnum.Linear(), torch.float32, expected)  # an error in a root counts twice
    assert_within(pcnum.log_likelihood(circuit, x, SquareRoot(), path=path), expected, allowed)
    history = pcnum.fit(circuit, x[:1], SquareRoot(), epochs=20, validation=0, path=path, progress=False)
    assert set(history["scheme"]) == {"SquareRoot"}
    assert history["train_bpd"].is_monotonic_decreasing
    assert logs(exact_joint(circuit)).flat[0] > expected[0] / 2


def test_a_subclass_takes_the_plain_walk_and_its_product_sees_no_padding():
    arities = []

    class Counting(pcnum.NoFlo):
        def product(self, children):
            arities.extend([len(children)] * len(children[0].mantissa))
            return super().product(children)

    circuit, x = pcnum.Circuit.random(pcnum.table_tree(7), 2, 2), np.zeros((1, 7), int)
    pcnum.log_likelihood(circuit, x, Counting())
    assert sorted(arities) == [2, 2, 3, 3]
    with pytest.raises(ValueError, match="no fast path.*Counting"):
        pcnum.log_likelihood(circuit, x, Counting(), path="fast")
