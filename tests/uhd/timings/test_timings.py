import csv
import gzip

import pytest

from uhd.errors import TrainingError
from uhd.timings import csv_files
from uhd.timings.csv_files import write_csv
from uhd.timings.table import read_timings

CLEAN = """benchmark,device,kernel,avgTimeMs,is_valid,x.dims[0],x.packed,x.dtype,let.fill,kernel.tile
p1,gfx942,small,0.25,True,4096,True,HALF,0.5,16
p1,gfx942,large,1.5,True,4096,True,HALF,1,64
p1,gfx942,wrong,0.125,False,4096,True,HALF,1,32
p2,gfx942,small,1234.5,True,7,False,FLOAT,,16
"""
EUROPEAN = CLEAN.replace(",", ";").replace("0.", "0,").replace("1.5", "1,5").replace("1234.5", "1234,5")
HEADER = "benchmark,kernel,avgTimeMs,x.n,is_valid\n"


@pytest.fixture
def read(tmp_path):
    def read(*contents, engine=None):
        paths = [tmp_path / f"table{number}.csv" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_timings(paths, engine)

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("True", "TRUE").replace("False", "FALSE"),
        CLEAN.replace(",", " , ").replace("avgTimeMs", "AVGTIMEMS"),
        "Timings, second run\n\n" + CLEAN.replace("\n", ",,\n,,,\n"),
        CLEAN.replace("p2", CLEAN.splitlines()[0] + "\np2"),
        CLEAN.replace("4096", '"4,096"').replace("1234.5", '"1,234.50"'),
        CLEAN.replace("4096", "4.096E+03").replace(",,16", ",#N/A,16.0"),
        EUROPEAN,
        "sep=;\n" + EUROPEAN.replace("4096", "4.096").replace("1234,5", "1.234,5"),
        "\n".join('"' + line.replace(";", '","') + '"' for line in EUROPEAN.splitlines()),
    ],
    ids=range(14),
)
def test_a_table_reads_the_same_however_it_was_saved(read, saved):
    timings = read(saved)
    assert (timings.benchmark, timings.kernel) == (["p1", "p1", "p2"], ["large", "small", "small"])
    assert timings.milliseconds.tolist() == [1.5, 0.25, 1234.5]
    assert timings.left_out == {"is_valid is false": 1}
    assert repr(timings.columns) == repr(
        {
            "kernel.tile": [64, 16, 16],
            "let.fill": [1.0, 0.5, None],
            "x.dims[0]": [4096, 4096, 7],
            "x.dtype": ["HALF", "HALF", "FLOAT"],
            "x.packed": [True, True, False],
        }
    )


def test_hipdnns_table_names_kernels_by_their_metadata(shared_data):
    timings = read_timings([shared_data / "descriptor-sets/singles/bench_csv/hipdnn_bench.csv"])
    assert (timings.kernel, timings.device, timings.engine) == (
        ["tile_m=64"],
        ["8215566447713624081"],
        "hipkernel:Example",
    )
    assert (timings.milliseconds.tolist(), timings.left_out) == ([0.52], {"config_not_applicable": 1})


def test_rows_without_a_positive_time_are_counted(read):
    timings = read(HEADER + "".join(f"p,k{time},{time},1,1\n" for time in ("", 0, -1, "inf", "nan", "slow", True, 2)))
    assert (timings.kernel, timings.left_out) == (["k2"], {"no positive time": 7})


def test_a_wrong_result_counts_against_a_kernel_until_it_is_stale(read):
    rows = "p,right,1,Unknown,\np,wrong,1,False,mismatch\np,mended,1,False,stale: the kernel has changed\n"
    assert list(read("benchmark,kernel,avgTimeMs,numerically_valid,skip_reason\n" + rows).failed) == ["wrong"]


def test_a_row_of_totals_is_no_problem(read):
    assert read(HEADER + "p,k,2,1\ntotal,k,3,1\nTotal,,5,2\n").benchmark == ["p", "total"]


def test_tables_are_joined_and_repeated_timings_give_their_median(read):
    timings = read(HEADER + "p,a,1,5\np,a,90,5\np,b,4,5\n", "kernel;benchmark;avgTimeMs;y.n\na;p;0,5;8\n")
    assert timings.efficiency.tolist() == [1, 0.25]
    assert timings.columns == {"x.n": [None, 5], "y.n": [8, None]}
    assert timings.left_out == {}


def test_timings_of_other_code_or_without_a_check_are_not_combined(read):
    rows = "p,a,9,old,verified\np,a,1,new,verified\np,a,3,new,verified\np,a,7,new,unverified\n"
    timings = read("benchmark,kernel,avgTimeMs,fingerprint,validation\n" + rows)
    assert (timings.milliseconds.tolist(), sum(timings.left_out.values())) == ([2], 2)


def test_a_problem_is_screened_unless_some_table_has_it_whole(read):
    header = "benchmark,kernel,avgTimeMs,screened,skip_reason\n"
    timings = read(header + "p,a,1,False,\np,b,,True,untimed: no\nq,a,1,True,\n", header + "q,a,1,False,\n")
    assert (timings.is_screened.tolist(), timings.left_out, timings.failed) == ([True, False], {"untimed": 1}, {})


def test_one_engine_is_read_at_a_time(read):
    table = "benchmark,kernel,avgTimeMs,engine\np,k,1,a:a\np,k,2,b:b\n"
    assert read(table, engine="b:b").milliseconds.tolist() == [2]
    with pytest.raises(TrainingError, match="choose one with --engine"):
        read(table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", 'csv: no header with a column "avgTimeMs"'),
        (HEADER, "no row can be used"),
        (HEADER + "p,k,1,1,no\n", "1 left out (is_valid is false)"),
        (HEADER + "p,k,1,1,FALSCH\n", 'csv:2: is_valid must be true or false, found "FALSCH"'),
        (HEADER + ",k,1,1\n", 'csv:2: the row has no "benchmark"'),
        (HEADER + "p,k,0,5,1,1\n", "csv:2: the row has 6 cells, and the header has 5"),
        (HEADER + 'p,k,"1,234",1\n', 'csv:2: the comma in "1,234" may mark decimals or thousands'),
        (HEADER + 'p,a,0.5,1\np,b,"0,5",1\n', 'csv:3: "0,5" and the earlier "0.5" differ in their decimal mark'),
        (HEADER + "p,a,1,1\np,b,1,1\nq,a,1,1O\n", 'csv:4: x.n holds numbers, but here "1O"'),
        (HEADER + "p,a,1,1\np,a,1,2\n", 'csv:3: benchmark "p" had x.n = 1 in an earlier row, and here 2'),
        (HEADER + 'p,"a,1,1\np,b,1,1\n', "csv:2: not valid CSV; is a quote left open?"),
        ("avgTimeMs,x.n,x.n\n", 'csv:1: the column "x.n" is repeated'),
        ("avgTimeMs,x.dims[a]\n", 'the column "x.dims[a]" is not a reference'),
        (HEADER.encode() + b"caf\xe9,k,1\n", "not UTF-8 text"),
        (gzip.compress(CLEAN.encode())[:-9], "cannot be read"),
    ],
    ids=range(15),
)
def test_a_table_that_cannot_be_trusted_is_refused(read, content, message):
    with pytest.raises(TrainingError) as refused:
        read(content)
    assert message in str(refused.value)


def test_the_size_limit_counts_what_is_unpacked(read, monkeypatch):
    monkeypatch.setattr(csv_files, "MOST_BYTES", 1 << 20)
    with pytest.raises(TrainingError, match="limit of 1 MiB"):
        read(gzip.compress(b"\n" * (2 << 20)))


def test_what_we_write_is_no_formula_and_reads_back(tmp_path):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", "'quoted", "64", "TRUE", "nan", "a,b;\n=c"]
    rows = [
        {
            "benchmark": text,
            "kernel": "k",
            "avgTimeMs": 0.1 + 0.2,
            "kernel.name": text,
            "x.dims": (-1, 2**62 + 1)[:rank],
        }
        for rank, text in enumerate(texts)
    ]
    write_csv(tmp_path / "table.csv.gz", rows)
    with gzip.open(tmp_path / "table.csv.gz", "rt", newline="") as stream:
        assert {cell for row in csv.reader(stream) for cell in row if cell.startswith(tuple("=+-@\t"))} == {"-1"}
    timings = read_timings([tmp_path / "table.csv.gz"])
    assert timings.benchmark == timings.columns["kernel.name"] == sorted(texts)
    assert (set(timings.milliseconds), set(timings.columns["x.dims[1]"])) == ({0.1 + 0.2}, {None, 2**62 + 1})
