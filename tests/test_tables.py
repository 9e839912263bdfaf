"""Text tables as other programs save them."""

from pathlib import Path

import numpy as np
import pytest

X = [[1.5, -2.0, 0.25], [3.0, 4.5, -6.0]]
NAN = np.nan


def read(command, text, *options):
    Path("x.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    command("convert", "x.csv", "--to", "fp32", "-o", "y.npy", *options)
    return np.load("y.npy")


SAVED = {
    "pandas": ",0,1,2\n0,1.5,-2.0,0.25\n1,3.0,4.5,-6.0\n",
    "pandas, named": ",a,b,c\nfirst,1.5,-2.0,0.25\nsecond,3.0,4.5,-6.0\n",
    "pandas, tabs": "\t0\t1\t2\n0\t1.5\t-2.0\t0.25\n1\t3.0\t4.5\t-6.0\n",
    "R write.csv": '"","V1","V2","V3"\n"1",1.5,-2,0.25\n"2",3,4.5,-6\n',
    "R write.csv2": '"";"V1";"V2";"V3"\n"1";1,5;-2;0,25\n"2";3;4,5;-6\n',
    "R write.table": '"V1" "V2" "V3"\n"1" 1.5 -2 0.25\n"2" 3 4.5 -6\n',
    "Excel": "\ufeffsep=;\r\nWeights;;\r\n;;\r\n1,5;-2;2,50E-01\r\n3;4,5;-6\r\n",
    "MATLAB": "   1.5000000e+00  -2.0000000e+00   2.5000000e-01\n   3.0000000e+00   4.5000000e+00  -6.0000000e+00\n",
    "Octave": "# name: x\n# rows: 2\n# columns: 3\n 1.5 -2 0.25\n 3 4.5 -6\n\n\n",
    "savetxt": "# weights of layer 1\n1.5 -2 0.25\n% 2 of 2\n3 4.5 -6\n# sum, 1.25\n",
    "a last line of one tab": "1.5,-2,0.25\n3,4.5,-6\n\t",
}


@pytest.mark.parametrize("program", SAVED)
def test_a_table_that_has_one_reading_needs_no_option(command, program):
    assert read(command, SAVED[program]).tolist() == X and "warning" not in command.err


def test_truth_values(command):
    assert read(command, "True,False\nTRUE,false\n").tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize(
    ("text", "as_it_is", "agrees", "other", "otherwise"),
    [
        ("0,1,2\n3,-1,4\n", [[0, 1, 2], [3, -1, 4]], "--header-rows 0", "--header-rows 1", [[3, -1, 4]]),
        (
            "index,a,b\n0,1.5,2.5\n1,3.5,4.5\n",
            [[0, 1.5, 2.5], [1, 3.5, 4.5]],
            "--label-columns 0",
            "--label-columns 1",
            [[1.5, 2.5], [3.5, 4.5]],
        ),
        ("Wert\n7,5\n2,25\n", [[7, 5], [2, 25]], "--delimiter ,", "--decimal ,", [[7.5], [2.25]]),
        ("1,2\n3,4\n\t", [[1, 2], [3, 4]], "--delimiter ,", "--decimal ,", [[1.2], [3.4]]),
        ('a\n1.5\n""\n3.5\n', [[1.5], [3.5]], "--empty-rows skip", "--empty-rows keep", [[1.5], [NAN], [3.5]]),
        ("1.5\n\n3.5\n", [[1.5], [3.5]], "--empty-rows skip", "--empty-rows keep", [[1.5], [NAN], [3.5]]),
    ],
)
def test_a_table_that_has_two_gets_a_warning_with_both_options(command, text, as_it_is, agrees, other, otherwise):
    np.testing.assert_array_equal(read(command, text), as_it_is)
    assert "warning" in command.err and agrees in command.err and other in command.err
    for option, wanted in ((agrees, as_it_is), (other, otherwise)):
        np.testing.assert_array_equal(read(command, text, *option.split()), np.float32(wanted))
        assert "warning" not in command.err


@pytest.mark.parametrize(
    ("text", "option", "wanted"),
    [
        ("0,1,2\n0.5,1.5,2.5\n", "--header-rows 1", [[0.5, 1.5, 2.5]]),
        ("a,b\n1.5,NA\n,2.5\n", "--missing nan", [[1.5, NAN], [NAN, 2.5]]),
        ("1.5,2.5,\n3.5,4.5,5.5\n", "--missing nan", [[1.5, 2.5, NAN], [3.5, 4.5, 5.5]]),
        ("name,a\nx,1.5\ny,2.5\n", "--label-columns 1", [[1.5], [2.5]]),
        ("Layer 3,2026\n1.5,2.5\n", "--header-rows 1", [[1.5, 2.5]]),
        ("1.5|2.5\n", "--delimiter |", [[1.5, 2.5]]),
        ('"1,250",5\n', "--decimal ,", [[1.25, 5]]),
        ("1.5\t2.5\r\n".encode("utf-16"), "--encoding utf-16", [[1.5, 2.5]]),
    ],
    ids=range(8),
)
def test_a_refusal_names_the_option_that_helps(command, text, option, wanted):
    Path("x.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    command.refuses("convert", "x.csv", "-o", "y.npy", because=option.split()[0])
    np.testing.assert_array_equal(read(command, text, *option.split()), wanted)


@pytest.mark.parametrize("cell", ["#DIV/0!", "about 1.5", "NA"])
def test_a_bad_first_value_does_not_pass_for_a_heading(command, cell):
    assert read(command, f"w\n{cell}\n3.5\n").tolist() == [[3.5]] and "warning: x.csv: line 2" in command.err


def test_an_option_can_name_one_file(command):
    Path("a.csv").write_text("0,1\n2.0,4.0\n")
    Path("b.csv").write_text("1.0\n8.0\n")
    command("gemm", "a.csv", "b.csv", "--header-rows", "a.csv=1", "-o", "d.npy")
    assert np.load("d.npy") == 34
    command.refuses("gemm", "a.csv", "b.csv", "--header-rows", "c.csv=1", "-o", "d.npy", because="not an input")


@pytest.mark.parametrize("name", ["x.csv", "x.tsv"])
@pytest.mark.parametrize(
    "values",
    [np.arange(6).reshape(2, 3), [[0, 5], [1, 7]], [[1.125, 2.375]], [[NAN], [1], [-np.inf]], np.ones((2, 40_000))],
    ids=["column numbers", "row numbers", "thousands", "special", "long rows"],
)
def test_our_own_tables_give_no_warning(command, name, values):
    np.save("x.npy", np.float32(values))
    command("convert", "x.npy", "--to", "fp32", "-o", name)
    command("convert", name, "--to", "fp32", "-o", "y.npy")
    assert command.err == ""
    np.testing.assert_array_equal(np.load("y.npy"), values)
