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
    ("text", "wanted"),
    [
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("a,b\n1,2\n3,4\n\t", [[1, 2], [3, 4]]),
        ("True,False\n0,1\n", [[1, 0], [0, 1]]),
        ("#a,b\n1.5,2.5\n#checked\n\n3.5,4.5\n# rows, 2, columns, 2\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("2026 results\n\nx,y\nkg,m\n1.5,2.5\n", [[1.5, 2.5]]),
    ],
)
def test_plain_tables_read_without_a_warning(command, text, wanted):
    assert read(command, text).tolist() == wanted and "warning" not in command.err


LABELS = "--label-columns 0", "--label-columns 1"
HEADING = "--header-rows 0", "--header-rows 1"
GAP = "--empty-rows skip", "--empty-rows keep"
COMMAS = "--delimiter ,", "--decimal ,"


@pytest.mark.parametrize(
    ("text", "options", "one", "other"),
    [
        ("0,1\n0.5,1.5\n", HEADING, [[0, 1], [0.5, 1.5]], [[0.5, 1.5]]),
        ("0,1,2\n3,-1,4\n", HEADING, [[0, 1, 2], [3, -1, 4]], [[3, -1, 4]]),
        ("Unnamed: 0,a,b\n0,0.5,1.5\n1,2.5,3.5\n", LABELS, [[0, 0.5, 1.5], [1, 2.5, 3.5]], [[0.5, 1.5], [2.5, 3.5]]),
        ("id,a\n7,0.5\n3,2.5\n", LABELS, [[7, 0.5], [3, 2.5]], [[0.5], [2.5]]),
        ("1,0.5\n2,2.5\n", LABELS, [[1, 0.5], [2, 2.5]], [[0.5], [2.5]]),
        ("Wert\n1,5\n3,05\n", COMMAS, [[1, 5], [3, 5]], [[1.5], [3.05]]),
        ("1,5\n3,05\n", COMMAS, [[1, 5], [3, 5]], [[1.5], [3.05]]),
        ("1.5,2.5\n,\n3.5,4.5\n", GAP, [[1.5, 2.5], [3.5, 4.5]], [[1.5, 2.5], [NAN, NAN], [3.5, 4.5]]),
        ("1.5,2.5\n,\n", GAP, [[1.5, 2.5]], [[1.5, 2.5], [NAN, NAN]]),
        ("a,b\n,\n1.5,2.5\n", GAP, [[1.5, 2.5]], [[NAN, NAN], [1.5, 2.5]]),
        ('a\n1.5\n""\n3.5\n', GAP, [[1.5], [3.5]], [[1.5], [NAN], [3.5]]),
        ("1.5\n\n3.5\n", GAP, [[1.5], [3.5]], [[1.5], [NAN], [3.5]]),
        ("a\n\n3.5\n", GAP, [[3.5]], [[NAN], [3.5]]),
    ],
)
def test_a_table_that_has_two_readings_is_refused_with_both_options(command, text, options, one, other):
    Path("x.csv").write_text(text)
    for option, wanted in zip(options, (one, other), strict=True):
        command.refuses("convert", "x.csv", "-o", "y.npy", because=option)
        np.testing.assert_array_equal(read(command, text, *option.split()), np.float32(wanted))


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
        ("1,5;2,5\n#NV;3,5\n4,5;5,5\n", "--missing nan", [[1.5, 2.5], [NAN, 3.5], [4.5, 5.5]]),
        ("#WERT!;#NV\n4,5;5,5\n", "--missing nan", [[NAN, NAN], [4.5, 5.5]]),
        ("1.5,2.5\n#0.5,3.5\n", "--comments #", [[1.5, 2.5]]),
        ("mean,1.5\n% change,2.5\n", "--label-columns 1 --comments none", [[1.5], [2.5]]),
    ],
    ids=range(12),
)
def test_a_refusal_names_the_option_that_helps(command, text, option, wanted):
    Path("x.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    command.refuses("convert", "x.csv", "-o", "y.npy", because=option.split()[0])
    np.testing.assert_array_equal(read(command, text, *option.split()), wanted)


@pytest.mark.parametrize(
    "text",
    [
        *[f"w\n{cell}\n3.5\n" for cell in ("#DIV/0!", "about 1.5", "NA", "#Error", "-", "Err:502", "####")],
        "1 234,5;2 345,5\n4,5;5,5\n",
        "$1.50,$2.50\n3.5,4.5\n",
        "5%,7%\n3.5,4.5\n",
        ",a,b\nx,NA,NA\ny,1.5,2.5\n",
        ",0,1\n,2,3\n",
        "1.5,2.5\n#nv,3.5\n",
        "1.5 2.5\n#nv 3.5\n",
        "name,a\nmean,1.5\n% change,2.5\n",
        "name,a,b\nmean,1.5,3.5\n% change,2.5,\n",
        "name,a,b\nx,,\ny,1.5,2.5\n",
        "a,b\n1,5,2,5\n",
    ],
)
def test_no_row_that_could_be_data_is_dropped(command, text):
    Path("x.csv").write_text(text)
    labels = ["--label-columns", 1] * text.startswith(("name", ",a"))
    command.refuses("convert", "x.csv", "-o", "y.npy", *labels, because=" --")


def test_an_option_can_name_one_file(command):
    Path("a.csv").write_text("0,1\n2.0,4.0\n")
    Path("b.csv").write_text("1.0\n8.0\n")
    command("gemm", "a.csv", "b.csv", "--header-rows", "a.csv=1", "-o", "d.npy")
    assert np.load("d.npy") == 34
    command.refuses(
        "gemm", "a.csv", "b.csv", "--header-rows", 0, "--missing", "c.csv=1", "-o", "d.npy", because="not an input"
    )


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
