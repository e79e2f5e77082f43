"""Other programs' files: small ones with closed forms, damaged ones, and the published ones if they are at hand."""

import math
import pickle
import random
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from graphs import published, states
from typer.testing import CliRunner

import pcnum
from pcnum.cli import app

LOG = {p: repr(math.log(p)) for p in (0.1, 0.2, 0.25, 0.75, 0.8, 0.9)}
JOINT = [0.75 * 0.9, 0.75 * 0.1, 0.25 * 0.2, 0.25 * 0.8]  # of 00, 01, 10 and 11, in each of the files
FILES = {
    "psdd": f"""c a comment
psdd 99
L 7 0 1
L 3 0 -1
T 12 2 2 {LOG[0.8]}
T 5 2 2 {LOG[0.9]} {LOG[0.1]}
D 0 1 2 7 12 {LOG[0.25]} 3 5 {LOG[0.75]}
""",
    "jpc": f"""jpc 9
L 0 0 1
L 1 0 -1
L 2 0 2
L 3 0 -2
S 4 0 2 2 {LOG[0.8]} 3 {LOG[0.2]}
S 5 0 3 2 {LOG[0.1]} 3 {LOG[0.9]} 2 -Inf
P 6 0 2 0 4
P 7 0 2 1 5
S 8 0 2 6 {LOG[0.25]} 7 {LOG[0.75]}
""",
    "ac": """nnf 19 20 8
l -1
l 1
l -2
l 2
l 3
l 4
l 5
l 6
l 7
l 8
* 2 2 6
* 2 3 7
* 2 2 8
A 2 3 9
+ 2 10 11
O 2 2 12 13
* 3 0 4 14
* 3 1 5 15
+ 2 16 17
""",
    "lmap": """c Following is the literal map:
cc$K$ALWAYS_SUM
cc$S$NORMAL
cc$V$rain$2
cc$V$cold$2
cc$I$-2$1.0$+$cold$0
cc$I$2$1.0$+$cold$1
cc$I$-1$1.0$+$rain$0
cc$I$1$1.0$+$rain$1
"""
    + "".join(f"cc$C${n}${p}$I$\n" for n, p in enumerate((0.75, 0.25, 0.9, 0.1, 0.2, 0.8), start=3)),
    "spn": """Root SumNode(0.75*Dry, 2.5e-01*Wet){
    Dry ProductNode(A, B){
        A Categorical(rain|p=[1.0, 0.0])
        B Histogram(cold|[ 0., 1.,
             2.];[0.9,0.1])
        }
    Wet ProductNode(C, D){
        C Bernoulli(rain|p=1.0)
        D Histogram(cold|[0.,1.,2.];[0.2,0.8];[0.,1.])
        }
    }

# rain;cold
""",
}
FORMATS = ("psdd", "jpc", "ac", "spn")


def write(folder, change=lambda text: text, **texts):
    for suffix, text in (FILES | texts).items():
        (folder / f"c.{suffix}").write_bytes(change(text).encode())


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "  \n\n \t\n"], ids=["unix", "windows", "mac", "blank"])
def test_a_file_gives_its_closed_form(suffix, end, tmp_path):
    write(tmp_path, lambda text: "\ufeff" + text.replace("\n", end))
    circuit = pcnum.read_circuit(tmp_path / f"c.{suffix}")
    np.testing.assert_allclose(circuit(states((2, 2))).exp().detach(), JOINT, rtol=1e-14)
    assert circuit([[1, 0]], observed=[True, False]).exp().item() == pytest.approx(0.25, rel=1e-14)
    assert re.fullmatch(r"line \d+", circuit.notes["nodes"][-1])
    if suffix in ("ac", "spn"):
        assert circuit(pd.DataFrame({"cold": [1], "rain": [0]})).exp().item() == pytest.approx(JOINT[1])


def test_spflows_gaussians_shared_nodes_and_numbered_columns(tmp_path):
    leaf = "G Gaussian(V0|mean=1.0;stdev=2.0)"
    write(tmp_path, spn=f"S SumNode(0.5*G, 1.5*G){{\n{leaf}\n{leaf}\n}}")
    assert pcnum.read_circuit(tmp_path / "c.spn")([[3.0]]).exp().item() == pytest.approx(
        math.exp(-0.5) / math.sqrt(2 * math.pi)
    )


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        ("psdd", "7 12", "7 13", "line 7: its child 13 is on no earlier line"),
        ("psdd", "7 12", "7 3", "line 7: two of its children hold variable 0"),
        ("psdd", "D 0 1 2", "D 0 1 3", "line 7: it counts 3 children"),
        ("psdd", "L 3", "L 7", "line 4: an earlier line has the id 7"),
        ("psdd", "0 -1", "0 0", "line 4: a literal .* never 0"),
        ("psdd", LOG[0.8], "0.8", "line 5: a log-probability is above 0"),
        ("psdd", LOG[0.25], "-800", "line 7: the log-weight -800"),
        ("psdd", LOG[0.25], "nan", "line 7: 'nan' is not a number"),
        ("psdd", "psdd 99", "psdd 99999999999", "line 2: the header counts"),
        ("psdd", "psdd 99", "vtree 3", "line 2: expected L"),
        ("jpc", "L 0 0 1", "L 0 0 99999999", "line 2: the variable must"),
        ("ac", "l 8", "l 9", "line 11: c.lmap has no literal 9"),
        ("lmap", "$0.75$", "$-0.75$", "c.lmap: line 10: -0.75 is negative"),
        ("lmap", "$0.75$", "$1e-400$", "c.lmap: line 10: 1e-400 is too near to 0"),
        ("lmap", "ALWAYS_SUM", "ALWAYS_MAX", "line 2: .* ALWAYS_MAX"),
        ("lmap", "cc$V$cold$2", "cc$V$cold$2\ncc$V$wind$3", "no indicator for its variable 'wind'"),
        ("spn", "0.75*", "-0.75*", "line 1: -0.75 is negative.*squared circuits"),
        ("spn", "(C, D)", "(C, Root)", "line 7: .* cycle"),
        ("spn", "(C, D)", "(C, E)", "line 7: its child 'E' is on no line"),
        ("spn", "(C, D)", "(C)", "line 1: it is not smooth.* line 7 lacks variable 1"),
        ("spn", "Bernoulli", "Poisson", "line 8: pcnum has no Poisson"),
        ("spn", "# rain;cold", "", "no last line"),
        ("spn", "# rain;cold", "# rain;cold;wind", "no leaf holds the column 'wind'"),
        ("spn", FILES["spn"], "##NODES##\n0,SUM\n", "line 1: .*Other programs' formats end in .spn too"),
        ("psdd", FILES["psdd"], "", "holds no nodes"),
    ],
    ids=lambda value: value[:12],
)
def test_an_error_names_the_line(suffix, old, new, message, tmp_path):
    write(tmp_path, **{suffix: FILES[suffix].replace(old, new)})
    with pytest.raises(ValueError, match=message):
        pcnum.read_circuit(tmp_path / f"c.{suffix.replace('lmap', 'ac')}")


def test_a_file_that_is_cut_short_is_noticed(tmp_path):
    lines = FILES["jpc"].splitlines(keepends=True)
    write(tmp_path, jpc="".join(lines[:-1]))
    with pytest.warns(UserWarning, match="no node uses, first on line 8.*cut short"):
        pcnum.read_circuit(tmp_path / "c.jpc")
    write(tmp_path, jpc="".join(lines[:-3]))
    with pytest.raises(ValueError, match="holds variable 0.*cut short"):
        pcnum.read_circuit(tmp_path / "c.jpc")


def test_what_is_no_circuit_is_refused_by_name(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    (tmp_path / "a.jpc").write_bytes(pickle.dumps(Touch()))
    torch.save({}, tmp_path / "b.jpc")
    (tmp_path / "c.txt").write_text(FILES["psdd"])
    (tmp_path / "d.ac").write_text(FILES["ac"])
    for name, message in {"a.jpc": "PyJuice", "b.jpc": "never unpickles", "c.txt": "must end in .psdd"}.items():
        with pytest.raises(ValueError, match=message):
            pcnum.read_circuit(tmp_path / name)
    for name in ("d.ac", "e.psdd", "f"):
        with pytest.raises(FileNotFoundError):
            pcnum.read_circuit(tmp_path / name)
    assert not (tmp_path / "touched").exists()


def test_depth_needs_no_recursion_and_has_a_limit(tmp_path):
    def chains(depth):
        jpc = "L 0 0 1\n" + "".join(f"S {n + 1} 0 1 {n} -1\n" for n in range(depth))
        spn = (
            "".join(f"N{n} SumNode({math.exp(-1)}*N{n + 1}){{\n" for n in range(depth)) + f"N{depth} Bernoulli(V0|p=1)"
        )
        write(tmp_path, jpc=jpc, spn=spn)
        return tmp_path / "c.jpc", tmp_path / "c.spn"

    for file in chains(1500):
        assert pcnum.read_circuit(file)([[1]]).item() == pytest.approx(-1500, rel=1e-12)
    with pytest.raises(ValueError, match="line 50002: .*the depth 50,000"):
        pcnum.read_circuit(chains(50_001)[0])


@pytest.mark.parametrize("suffix", [*FORMATS, "lmap"])
def test_a_damaged_file_gives_a_circuit_or_a_clear_error(suffix, tmp_path):
    rng, outcomes = random.Random(suffix), set()
    pieces = re.split(r"([\s$,;|()\[\]*={}])", FILES[suffix])
    odd = ["", "-1", "0", "1e999", "-inf", "nan", "9" * 40, "²", "\0", "\n", "(", "$", "1e300", "4097", *pieces]
    for _ in range(150):
        changed = list(pieces)
        for _ in range(rng.randint(1, 3)):
            changed[rng.randrange(len(changed))] = rng.choice(odd)
        write(tmp_path, **{suffix: "".join(changed[: rng.choice([None, None, rng.randrange(len(changed))])])})
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                circuit = pcnum.read_circuit(tmp_path / f"c.{suffix.replace('lmap', 'ac')}")
        except ValueError as error:
            assert re.search(r"cannot read .*(line \d+|no nodes|no leaf|no indicator)", str(error)), "".join(changed)
            outcomes.add("error")
        else:
            assert circuit(np.zeros((1, circuit.variables))).item() < math.inf
            outcomes.add("circuit")
    assert outcomes == {"error", "circuit"}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "command",
    [["score"], ["probe", "--quiet", "--dtype", "float32"], ["precision", "--tolerance", "0.1"]],
    ids=lambda c: c[0],
)
def test_the_commands_take_these_files(suffix, command, tmp_path):
    write(tmp_path)
    (tmp_path / "x.csv").write_text("0,0\n1,1\n")
    done = CliRunner().invoke(app, [*command, str(tmp_path / f"c.{suffix}"), str(tmp_path / "x.csv")])
    assert done.exit_code == 0, done.exception
    assert command[0] != "score" or f"{math.log(JOINT[0] * JOINT[3]) / 2:.4f} nats" in done.output


@pytest.mark.parametrize(
    ("file", "data", "mean"),
    [
        ("psdd/nltcs.psdd", "nltcs", -6.04476446),
        ("psdd/plants.psdd", "plants", -13.35422290),
        ("psdd/baudio.psdd", "baudio", -41.59412350),
        ("psdd/dna.psdd", "dna", -83.49283472),
        ("psdd/bbc.psdd", "bbc", -258.05269558),
        ("spflow/NLTCS_200.spn", "nltcs", -6.18299837),
        ("juice/mnist_cats8_181.jpc", "mnist", -100.50986536),
    ],
)
def test_a_published_circuit_scores_as_another_reader_found(file, data, mean):
    circuit = pcnum.read_circuit(published(f"circuits/{file}"))
    if data == "mnist":
        x = pcnum.load_dataset("mnist", root=published("data")).test.x[:1000] > 127
    else:
        x = published(f"data/twenty/{data}/{data}.test.data.gz")
    assert circuit(x, dtype=torch.float64).mean().item() == pytest.approx(mean, abs=1e-8)


def test_the_values_that_were_published_with_their_files():
    folder = published("circuits")
    little = pcnum.read_circuit(folder / "psdd/little_4var.psdd")([[0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1]])
    np.testing.assert_allclose(little.exp().detach(), [0.07, 0.03, 0.14], rtol=1e-12)
    nips = pcnum.read_circuit(folder / "spflow/NIPS5.spn")(folder / "spflow/NIPS5.inputs.txt")
    np.testing.assert_allclose(nips.detach(), np.loadtxt(folder / "spflow/NIPS5.outputs.txt"), atol=1e-8, rtol=0)


def test_the_compiled_alarm_network_agrees_with_its_tables():
    circuit = pcnum.read_circuit(published("circuits/ace/alarm.net.ac"))
    x = torch.cat([pcnum.sample(circuit, 100), pcnum.most_probable(circuit, np.zeros((1, 37), int), [False] * 37)])
    truth, sizes = np.zeros(len(x)), dict(zip(circuit.columns.names, circuit.leaves.sizes, strict=True))
    frame, text = circuit.columns.decode(x), published("circuits/ace/alarm.net").read_text()
    for child, parents, data in re.findall(r"potential \( (\w+) ([^)]*)\)\s*\{\s*data = ([^;]*);", text):
        names = [*parents.replace("|", "").split(), child]
        table = np.array(re.findall(r"[\d.e-]+", data), float).reshape([sizes[name] for name in names])
        truth += np.log(table[tuple(frame[name] for name in names)])
    np.testing.assert_allclose(circuit(x).detach(), truth, atol=1e-8, rtol=0)
    assert truth.argmax() == 100 or truth.max() == truth[100]
