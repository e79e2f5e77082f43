"""Other programs' files: small ones with closed forms, damaged ones, and the published ones if they are at hand."""

import gzip
import math
import pickle
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from graphs import published, states
from scipy import stats
from typer.testing import CliRunner

import pcnum
from pcnum.cli import app
from pcnum.io import circuit_files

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
JUICE_LEAVES = f"""jpc 7
I 0 0 1 1
C 1 0 1 {LOG[0.1]} {LOG[0.8]} {LOG[0.1]}
S 2 0 2 1 {LOG[0.25]} 0 {LOG[0.75]}
B 3 0 2 4 {LOG[0.2]}
G 4 0 3 -1.0 2.0
I 5 0 4 3
P 6 0 4 2 3 4 5
"""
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
        ("psdd", "D 0", "D 1", "its header counts 99 nodes, but it has 5"),
        ("psdd", "psdd 99", "tree 3", "line 2: expected L"),
        ("jpc", "L 0 0 1", "L 0 0 99999999", "line 2: the variable must"),
        ("ac", "l 8", "l 9", "line 11: c.lmap has no literal 9"),
        ("lmap", "$0.75$", "$-0.75$", "c.lmap: line 10: -0.75 is negative"),
        ("lmap", "$0.75$", "$1e-400$", "c.lmap: line 10: 1e-400 is too near to 0"),
        ("lmap", "ALWAYS_SUM", "ALWAYS_MAX", "line 2: .* ALWAYS_MAX"),
        ("lmap", "cc$V$cold$2", "cc$V$cold$2\ncc$V$wind$99999999999", "c.lmap: line 6: the number of states must"),
        ("spn", "0.75*", "-0.75*", "line 1: -0.75 is negative.*squared circuits"),
        ("spn", "(C, D)", "(C, Root)", "line 7: .* cycle"),
        ("spn", "(C, D)", "(C, E)", "line 7: its child 'E' is on no line"),
        ("spn", "(C, D)", "(C)", "line 1: it is not smooth.* line 7 lacks variable 1"),
        ("spn", "Bernoulli", "Poisson", "line 8: pcnum has no Poisson"),
        ("spn", "    }\n\n# rain;cold", "", "a brace is never closed"),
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


def assert_no_cut_is_another_circuit(file, places=None, opened=None):
    """Each cut is refused, or has lost nothing that counts."""
    whole, opened = file.read_bytes(), opened or file
    expected = None if places else pcnum.read_circuit(opened).to_arrays()  # a large file is read only if it must be
    for place in range(len(whole)) if places is None else places:
        file.write_bytes(whole[:place])
        try:
            circuit = pcnum.read_circuit(opened)
        except ValueError:
            continue
        if expected is None:
            file.write_bytes(whole)
            expected = pcnum.read_circuit(opened).to_arrays()
        np.testing.assert_equal(circuit.to_arrays(), expected, err_msg=str(whole[:place][-60:]))


# As Juice orders a chain's nodes, its first 1, 3 and 5 are PSDDs too.
CHAIN = f"psdd 7\nT 0 0 1 {LOG[0.2]}\n" + "".join(
    f"T {n} 0 {n // 2 + 2} {LOG[0.9]}\nD {n + 1} 0 1 {n - 1} {n} 0.0\n" for n in (1, 3, 5)
)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        *FILES.items(),
        ("psdd", CHAIN),
        ("psdd", FILES["psdd"].replace("psdd 99", "").replace("D 0", "D 20")),
        ("jpc", JUICE_LEAVES),
    ],
    ids=[*FILES, "chain", "no header", "leaves"],
)
def test_no_cut_of_a_small_file_is_another_circuit(suffix, text, tmp_path):
    write(tmp_path, **{suffix: text})
    assert_no_cut_is_another_circuit(tmp_path / f"c.{suffix}", opened=tmp_path / f"c.{suffix.replace('lmap', 'ac')}")


@pytest.mark.parametrize(
    "name",
    ["psdd/little_4var.psdd", "psdd/nltcs.psdd", "juice/mnist_cats8_181.jpc", "spflow/NIPS5.spn"],
)
def test_no_cut_of_a_published_file_is_another_circuit(name, tmp_path):
    file = Path(shutil.copyfile(published(f"circuits/{name}"), tmp_path / Path(name).name))
    ends = [found.end() for found in re.finditer(b"\n", file.read_bytes())]
    assert_no_cut_is_another_circuit(file, [*ends[:: len(ends) // 4], *ends[-282:][:1], ends[-2], -1, -2, -9])


def test_a_cut_says_what_showed_it(tmp_path):
    for suffix, text, message in [
        ("jpc", FILES["jpc"].partition("S 8")[0], "header counts 9 nodes, but it has 8"),
        ("jpc", FILES["jpc"][:-3], "line 10: it has no line end"),
        ("jpc", FILES["jpc"].partition("\n")[2], "no header, such as 'jpc 9'"),
        ("psdd", FILES["psdd"][:-15], "line 7: a PSDD's weights add up to 1, and these add up to 1.00578"),
        ("psdd", CHAIN.partition("\n")[2].partition("D 6")[0], "line 6: .* it is a leaf.*'psdd 6'"),
    ]:
        write(tmp_path, **{suffix: text})
        with pytest.raises(ValueError, match=message):
            pcnum.read_circuit(tmp_path / f"c.{suffix}")


def test_a_psdd_needs_no_last_line_end_after_a_number_with_all_its_digits(tmp_path):
    write(tmp_path, str.rstrip)
    np.testing.assert_allclose(pcnum.read_circuit(tmp_path / "c.psdd")(states((2, 2))).exp().detach(), JOINT)


@pytest.mark.parametrize("suffix", [*FORMATS, "safetensors"])
def test_gzip(suffix, tmp_path):
    write(tmp_path)
    pcnum.read_circuit(tmp_path / "c.jpc").save(tmp_path / "c.safetensors")
    for file in list(tmp_path.iterdir()):
        file.with_name(file.name + ".gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    packed = tmp_path / f"c.{suffix}.gz"
    np.testing.assert_allclose(pcnum.read_circuit(packed)(states((2, 2))).exp().detach(), JOINT, rtol=1e-14)
    for cut in [packed.read_bytes()[:place] for place in range(0, packed.stat().st_size, 3)]:
        packed.write_bytes(cut)
        with pytest.raises(ValueError, match="cannot read"):
            pcnum.read_circuit(packed)


def test_the_limit_of_size_holds_for_what_gzip_unpacks(tmp_path):
    (tmp_path / "c.jpc.gz").write_bytes(gzip.compress(b"c" * 2**20) * 129)
    with pytest.raises(ValueError, match="the limit of 128 MiB"):
        pcnum.read_circuit(tmp_path / "c.jpc.gz")


@pytest.mark.parametrize("suffix", [*FORMATS, "lmap"])
@pytest.mark.parametrize("limit", ["MAX_NODES", "MAX_EDGES"])
def test_the_limits_are_refused_before_any_node_is_made(suffix, limit, tmp_path, monkeypatch):
    write(tmp_path, ac="nnf 1 0 0\nl 1\n" if suffix == "lmap" else FILES["ac"])
    monkeypatch.setattr(circuit_files, limit, 1)
    monkeypatch.setattr(pcnum.Graph, "_add", None)
    with pytest.raises(ValueError, match="the file passes the limit"):
        pcnum.read_circuit(tmp_path / f"c.{suffix.replace('lmap', 'ac')}")


def test_juices_leaves(tmp_path):
    write(tmp_path, jpc=JUICE_LEAVES)
    circuit = pcnum.read_circuit(tmp_path / "c.jpc")
    assert circuit.leaves.sizes.tolist() == [3, 5, 0, 4]
    x = np.array([[first, count, 0.5, 3] for first in range(3) for count in range(5)])
    firsts = 0.25 * np.array([0.1, 0.8, 0.1]) + 0.75 * np.array([0, 1, 0])
    truth = np.outer(firsts, stats.binom.pmf(range(5), 4, 0.2)).ravel() * stats.norm.pdf(0.5, -1, 2)
    np.testing.assert_allclose(circuit(x).exp().detach(), truth, rtol=1e-13)


def test_a_chance_near_1_keeps_its_complement(tmp_path):
    write(tmp_path, jpc="jpc 1\nB 0 0 1 3 -1.0e-30\n")
    assert pcnum.read_circuit(tmp_path / "c.jpc")([[0]]).item() == pytest.approx(3 * math.log(1e-30))


def test_the_older_ace_and_variables_that_the_circuit_never_mentions(tmp_path):
    lmap = """cc$N$4
cc$V$wind$3$calm$breeze$gale
cc$V$rain$2$wind$wet
cc$V$cold$2$no$yes
cc$T$rain$2
cc$I$-1$1.0$rain$wind$0
cc$I$1$1.0$rain$wet$1
cc$P$2$0.75$rain$0
cc$A$3$0.25
"""
    write(tmp_path, ac="nnf 7 6 4\nL -1\nL 1\nL 2\nL 3\nA 2 0 2\nA 2 1 3\nO 1 2 4 5\n", lmap=lmap)
    circuit, x = pcnum.read_circuit(tmp_path / "c.ac"), states((3, 2, 2))
    assert circuit.columns.names == ("wind", "rain", "cold")
    np.testing.assert_allclose(circuit(x).exp().detach(), np.where(x[:, 1], 0.25, 0.75))
    assert circuit(x[:1], observed=[False, True, False]).exp().item() == pytest.approx(3 * 0.75 * 2)


@pytest.mark.parametrize(("name", "zeros"), [("book", -3.21887582), ("knapsack", -5.30450934)])
def test_the_older_aces_own_files(name, zeros):
    circuit = pcnum.read_circuit(published(f"circuits/ace-older/{name}.net.ac"))
    log_p = circuit(states(tuple(circuit.leaves.sizes.tolist())))
    assert (log_p[0].item(), log_p.logsumexp(0).item()) == pytest.approx((zeros, 0), abs=1e-8)


@pytest.mark.parametrize("name", ["c.txt", "c.spn"])
@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"% a comment\nnet \r\n{ \n}\nnode A", "Hugin's format"),
        (b"network unknown {\n}\nvariable A {", "format BIF"),
        (b'<?xml version="1.0"?>\n<BIF VERSION="0.3">', "XMLBIF"),
        (b"BAYES\n3\n", "UAI"),
        (b"c ids start at 0\nc\nvtree 3\nL 0 1", "a vtree"),
        (b"sdd 1\nT 0\n", "an SDD"),
        (FILES["lmap"].encode(), "ACE's map"),
        (FILES["jpc"].encode(), "must end in .jpc"),
        (b"(0.4*((Categorical(V0|p=[0.2, 0.8]) * Gaussian(V1|mean=0.0;stdev=1.0))) + ", "text of spn_to_str_ref_graph"),
        (b"(0.4*((0.5*(Bernoulli(a|p=0.5)) + ", "spn_to_str_equation"),
        (b"Histogram(V0|[0.,1.];[1.])", "spn_to_str_equation"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (gzip.compress(pickle.dumps({})), "a pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_called_that(name, content, kind, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=kind):
        pcnum.read_circuit(tmp_path / name)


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
        jpc = f"jpc {depth + 1}\nL 0 0 1\n" + "".join(f"S {n + 1} 0 1 {n} -1\n" for n in range(depth))
        spn = (
            "".join(f"N{n} SumNode({math.exp(-1)}*N{n + 1}){{\n" for n in range(depth)) + f"N{depth} Bernoulli(V0|p=1)"
        )
        write(tmp_path, jpc=jpc, spn=spn + "}" * depth)
        return tmp_path / "c.jpc", tmp_path / "c.spn"

    for file in chains(1500):
        assert pcnum.read_circuit(file)([[1]]).item() == pytest.approx(-1500, rel=1e-12)
    with pytest.raises(ValueError, match="line 50003: .*the depth 50,000"):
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
            circuit = pcnum.read_circuit(tmp_path / f"c.{suffix.replace('lmap', 'ac')}")
        except ValueError as error:
            assert re.search(r"cannot read .*(line \d+|no nodes|no leaf|no header|it is |must end)", str(error)), (
                "".join(changed)
            )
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
