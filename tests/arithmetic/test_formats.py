"""Every code of the 8- and 16-bit formats, and the ties between them, against other implementations."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import cache

import apytypes
import gfloat
import ml_dtypes
import mpmath
import numpy as np
import pytest
import torch

import pcnum
from pcnum import Fixed, Float, Logarithmic, Posit, Precision
from pcnum.arithmetic import wide
from pcnum.arithmetic.precision import as_format

FLOATS = [
    pcnum.E4M3,
    pcnum.E5M2,
    Float(5, 10),
    Float(8, 7),
    Float(4, 3, specials="nan", overflow="saturate"),
    Float(4, 4, signed=False, bias=14),
    Float(5, 11, signed=False, bias=30, specials="none"),
    Float(2, 1, specials="none"),
    Float(7, 0, specials="none"),
    Float(7, 0, bias=10, specials="none"),
]
EVERY_KIND = [Float(4, 3), Float(4, 3, subnormals=False), Fixed(2, 5), Posit(8, 0), Posit(8, 2), Logarithmic(4, 3)]


def around(numbers, ties=None):
    """The sorted positive numbers, the ties between them, and the float64 neighbours of all those."""
    points = np.concatenate([numbers, (numbers[:-1] + numbers[1:]) / 2 if ties is None else ties])
    return np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])


def in_gfloat(format):
    nans = {"ieee": 2**format.fraction - 1, "nan": 1, "none": 0}[format.specials]
    domain = gfloat.Domain.Extended if format.specials == "ieee" else gfloat.Domain.Finite
    sizes = {"bias": format.bias, "is_signed": format.signed, "has_nz": format.signed, "num_high_nans": nans}
    return gfloat.FormatInfo(
        "", format.bits, format.fraction + 1, domain=domain, has_subnormals=True, is_twos_complement=False, **sizes
    )


@pytest.mark.parametrize("format", FLOATS, ids=repr)
@pytest.mark.parametrize("rounding", ["nearest", "zero"])
def test_floats_round_as_gfloat_does(format, rounding):
    theirs = in_gfloat(format)
    codes = gfloat.decode_ndarray(theirs, np.arange(2 ** (format.bits - format.signed)))
    numbers = codes[np.isfinite(codes)]
    x = around(np.r_[numbers, 2 * numbers[-1] - numbers[-2], 2 * numbers[-1], 1e300])
    x = np.r_[x, -x] if format.signed else x
    mode = gfloat.RoundMode.TiesToEven if rounding == "nearest" else gfloat.RoundMode.TowardZero
    expected = gfloat.round_ndarray(theirs, x, mode, sat=format.overflow == "saturate")
    np.testing.assert_array_equal(replace(format, rounding=rounding).round(x), expected)
    assert format.largest() == numbers[-1]


@pytest.mark.parametrize(("name", "theirs"), [("E4M3", ml_dtypes.float8_e4m3fn), ("E5M2", ml_dtypes.float8_e5m2)])
def test_the_named_formats_are_the_ocp_ones(name, theirs):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(getattr(pcnum, name).round(x), x.astype(theirs).astype(float))
    assert as_format(name) == Precision(getattr(pcnum, name))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_torchs_names_round_as_the_installed_torch_does(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    assert as_format(dtype) == as_format(str(dtype))
    np.testing.assert_array_equal(as_format(dtype).values.round(x), x.to(dtype).double())


@pytest.mark.parametrize(("integer", "fraction"), [(0, 7), (3, 4), (5, 10)])
@pytest.mark.parametrize("rounding", ["nearest", "zero"])
@pytest.mark.parametrize("overflow", ["saturate", "wrap"])
def test_fixed_point_rounds_as_apytypes_does(integer, fraction, rounding, overflow):
    x = np.arange(-(2 ** (integer + fraction + 3)), 2 ** (integer + fraction + 3)) / 2 ** (fraction + 2)
    modes = {
        "quantization": apytypes.QuantizationMode.TIES_EVEN
        if rounding == "nearest"
        else apytypes.QuantizationMode.TO_ZERO,
        "overflow": apytypes.OverflowMode.SAT if overflow == "saturate" else apytypes.OverflowMode.WRAP,
    }
    theirs = apytypes.APyFixedArray.from_float(x, int_bits=10, frac_bits=20).cast(integer + 1, fraction, **modes)
    ours = Fixed(integer, fraction, rounding=rounding, overflow=overflow)
    np.testing.assert_array_equal(ours.round(x), theirs.to_numpy())


@cache
def posits(bits, exponent):
    """The positive posits in the order of their codes, read bit by bit as the standard defines them."""
    found = []
    for code in range(1, 2 ** (bits - 1)):
        text = format(code, f"0{bits - 1}b")
        run = len(text) - len(text.lstrip(text[0]))
        rest = text[run + 1 :].ljust(exponent, "0")
        scale = (run - 1 if text[0] == "1" else -run) * 2**exponent + int("0" + rest[:exponent], 2)
        found.append(float(Fraction(int("1" + rest[exponent:], 2), 2 ** len(rest[exponent:])) * Fraction(2) ** scale))
    return np.array(found)


@pytest.mark.parametrize(("bits", "exponent"), [(8, 0), (8, 1), (8, 2), (8, 4), (16, 1), (16, 2), (3, 0), (4, 3)])
def test_posits_round_on_their_bits(bits, exponent):
    numbers, ties = posits(bits, exponent), posits(bits + 1, exponent)[2:-1:2]  # a tie is a posit with one more bit
    x = np.r_[around(numbers, ties), 1e-300, 1e300]
    below, above = (np.searchsorted(ties, x, side) for side in ("left", "right"))
    expected = numbers[np.where(below % 2, below, above)]  # the place 0 has the code 1
    np.testing.assert_array_equal(Posit(bits, exponent).round(np.r_[x, -x, 0]), np.r_[expected, -expected, 0])
    towards_zero = numbers[(np.searchsorted(numbers, x, "right") - 1).clip(0)]
    np.testing.assert_array_equal(Posit(bits, exponent, rounding="zero").round(x), towards_zero)
    assert np.isnan(Posit(bits, exponent).round([math.inf, math.nan])).all()


@pytest.mark.parametrize("format", [Logarithmic(4, 3), Logarithmic(5, 11, signed=False, bias=30)], ids=repr)
def test_logarithms_round_between_the_powers_of_their_root_of_two(format):
    halves = range(1, 2 ** (format.integer + format.fraction + 1))
    powers = np.array(
        [float(mpmath.power(2, mpmath.mpf(n) / 2 ** (format.fraction + 1) - format.bias)) for n in halves]
    )
    numbers, ties = powers[1::2], powers[::2]
    for given, expected in [
        (numbers, numbers),
        (ties * (1 - 1e-12), np.r_[0, numbers]),
        (ties * (1 + 1e-12), np.r_[numbers, numbers[-1]]),
    ]:
        np.testing.assert_allclose(format.round(given), expected, rtol=1e-15)
    down = replace(format, rounding="zero")
    np.testing.assert_allclose(
        down.round(np.r_[numbers, numbers * (1 - 1e-10)]), np.r_[numbers, 0, numbers[:-1]], rtol=1e-15
    )
    assert format.bits in (8, 16)


@pytest.mark.parametrize("format", EVERY_KIND, ids=repr)
@pytest.mark.parametrize("value", [0.3, -1.7, 0.021])
def test_stochastic_rounding_is_unbiased_and_follows_its_seed(format, value):
    stochastic, x = replace(format, rounding="stochastic"), np.full(20_000, value)
    found = stochastic.round(x)
    low, high = np.unique(found)
    assert (
        np.isclose(format.round(value), [low, high]).any()
        and abs(found.mean() - value) < 4 * (high - low) / 2 / len(x) ** 0.5
    )
    assert (stochastic.round(x) == found).all() and (replace(stochastic, seed=1).round(x) != found).any()
    assert (stochastic.round(found) == found).all()


@pytest.mark.parametrize("format", EVERY_KIND, ids=repr)
@pytest.mark.parametrize("rounding", ["nearest", "zero"])
def test_a_wide_pair_rounds_as_its_plain_number_does(format, rounding):
    format = replace(format, rounding=rounding)
    x = torch.tensor([0, *np.geomspace(1e-40, 1e40, 3001), -0.3, 1e-300, 1e300])
    torch.testing.assert_close(
        wide.plain(format.rounded(wide.pair(x))), format.round(x), rtol=1e-14, atol=0, equal_nan=True
    )


def test_flushing_signs_and_shapes():
    assert Float(4, 3, subnormals=False).round([2**-6, 2**-7]).tolist() == [2**-6, 0]
    for format in (Float(4, 4, signed=False), Fixed(1, 7, signed=False), Logarithmic(4, 4, signed=False)):
        assert np.isnan(format.round(-0.5)) and format.bits == 8 and format.round([]).shape == (0,)
    given = torch.full((2, 3), 0.3).T
    assert pcnum.E5M2.round(given).dtype == torch.float64 and (pcnum.E5M2.round(given) == 0.3125).all()
    assert (given == 0.3).all()


@pytest.mark.parametrize(
    "format",
    [
        *FLOATS[4:7],
        Fixed(1, 7, False, overflow="wrap"),
        Posit(8, rounding="stochastic", seed=3),
        Logarithmic(4, 3, bias=15),
    ]
    + [Precision(Posit(8), Float(4, 3), torch.float32, {2: Fixed(1, 6)}, order="pairwise", keep_mass=True)],
    ids=repr,
)
def test_a_formats_name_makes_it_again(format):
    assert as_format(repr(format)) == as_format(format)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Float(0, 3), "exponent must"),
        (lambda: Float(4, 53), "fraction must"),
        (lambda: Float(1, 3), "no normal numbers"),
        (lambda: Float(4, 3, specials="none", overflow="infinity"), "overflow must be one of saturate"),
        (lambda: Posit(8, rounding="up"), "rounding must"),
        (lambda: Fixed(30, 30), "fraction must"),
        (lambda: Float(15, 16).round([1.0]), r"Float\(exponent=15, fraction=16\) has exponents beyond float64's"),
        (lambda: pcnum.rounding(Logarithmic(14, 8)), r"Logarithmic\(integer=14, fraction=8\) has exponents beyond"),
        (lambda: Precision(Precision(Posit(8))), "single formats"),
        (lambda: as_format("__import__('os')"), "is not a format"),
        (lambda: as_format(torch.int8), "It may also be"),
    ],
)
def test_bad_formats_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
