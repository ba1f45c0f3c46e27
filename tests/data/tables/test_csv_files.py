"""Reading CSV and TSV files, however they were saved."""

import codecs
import gzip

import pytest

from ipu_t5 import UserError
from ipu_t5.data.tables import table
from tests.data.tables.conftest import pairs

CLEAN = 'text,label\n"Café, ""très"" bon",007\n"two\nlines {label}",NA\nplain,1.0\nlast,TRUE\n'
EXAMPLES = [('Café, "très" bon', "007"), ("two\nlines {label}", "NA"), ("plain", "1.0"), ("last", "TRUE")]
XY = {"inputs": "x", "targets": "y"}
LONG = "Customer comment as typed by the support agent"


def with_separator(separator):
    return CLEAN.replace(",", separator).replace(f"Café{separator}", "Café,")


SAVED = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN[:-1],
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "semicolons": with_separator(";"),
    "tabs": with_separator("\t"),
    "spaces after commas": with_separator(", "),
    "sep line": "sep=;\n" + with_separator(";"),
    "header's case": CLEAN.replace("text,label", "Text , LABEL "),
    "title": "My reviews\n\n" + CLEAN,
    "padded title": "My reviews,\n,\n" + CLEAN,
    "empty rows": CLEAN.replace("plain", "\n,\n  \nplain") + ",\n,\n",
    "trailing separators": CLEAN.replace("\n", ",,\n").replace("two,,", "two"),
    "joined by cat": CLEAN.replace("plain", "\ufefftext,label\nplain"),
}


@pytest.mark.parametrize("columns", [(), ("text", "label")])
@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_examples(save, way, columns):
    assert pairs(save("a.CSV", SAVED[way]), *columns) == EXAMPLES


@pytest.mark.parametrize(
    ("name", "content", "options", "expected", "said"),
    [
        ("a.tsv", "The cat sat down.\tyes\n", {}, [("The cat sat down.", "yes")], ""),
        (
            "a.tsv",
            "dog\tHund\ncat\tKatze",
            {},
            [("dog", "Hund"), ("cat", "Katze")],
            "line 1: took ['dog', 'Hund'] for an",
        ),
        ("a.csv", "In (en),Out (de)", {}, [("In (en)", "Out (de)")], "header=True if it is a header"),
        ("a.tsv", "en\tde\ncat\tKatze", {"header": "true"}, [("cat", "Katze")], "took the columns to be"),
        ("a.tsv", "text\tlabel\na\tb", {}, [("a", "b")], "for a header"),
        ("a.tsv", "text\tlabel\na\tb", {"header": False}, [("text", "label"), ("a", "b")], ""),
        ("a.csv", "label,text\nb,a", {"header": True}, [("a", "b")], ""),
        ("a.csv", "id,target,input\n1,b,a", {}, [("a", "b")], "for a header"),
        ("a.csv", "1,b,a", {"header": "id,y,x", "inputs": "q: {x}", "targets": "y"}, [("q: a", "b")], ""),
        ("a.csv", "1,b,a", {"inputs": "{2} {0}", "targets": "1"}, [("a 1", "b")], ""),
        ("a.csv", "By,me\nx,y\na,b", {"inputs": "x", "targets": "y"}, [("a", "b")], "the header is at line 2"),
        ("a.csv", "By,me\ntext,label\na,b", {"header": 2}, [("a", "b")], ""),
        (
            "a.csv",
            "Review Text,y\na,b",
            {"inputs": "review_text", "targets": '{"y": "{y}"}'},
            [("a", '{"y": "b"}')],
            "",
        ),
        ("a.tsv", '"Hi\t1\nhe "said" so"\t2\n', {}, [('"Hi', "1"), ('he "said" so"', "2")], ""),
        ("a.tsv", '"Hi\t1\nthere"\t2\n', {}, [('"Hi', "1"), ('there"', "2")], "line 1: kept the quotes"),
        ("a.tsv", '"Hi"\t1\nthere\t2\n', {}, [('"Hi"', "1"), ("there", "2")], "line 1: kept the quotes"),
        ("a.tsv", '"Hi"\t1\nthere\t2\n', {"quoting": "excel"}, [("Hi", "1"), ("there", "2")], ""),
        ("a.tsv", '"Hi"\t"1"\n"there"\t"2"\n', {}, [("Hi", "1"), ("there", "2")], ""),
        ("a.tsv", '"Hi, you"\t1\nthere\t2\n', {}, [("Hi, you", "1"), ("there", "2")], "took the quotes off"),
        ("a.csv", '"Hi,1\nthere",2\n', {}, [("Hi,1\nthere", "2")], "lines 1 to 2: quotes join these"),
        ("a.csv", '"Hi,1\nthere",2\n', {"quoting": "none"}, [('"Hi', "1"), ('there"', "2")], ""),
        ("a.csv", '"A,1\nb, c,2\nd",3\n', {}, [("A,1\nb, c,2\nd", "3")], "lines 1 to 3: quotes join these"),
        ("a.csv", '"A,1\n\nb",2\n"C,3\nd",4', {}, [("A,1\n\nb", "2"), ("C,3\nd", "4")], "has 2 such rows"),
        ("a.csv", '"A.\nB, c.",1\n', {}, [("A.\nB, c.", "1")], ""),
        ("a.csv", "1,2,\n3,4,\n", {}, [("1", "2"), ("3", "4")], ""),
        ("a.csv", "x,y,z,\n1,2,,\n3,4,5,\n", XY, [("1", "2"), ("3", "4")], ""),
        ("a.csv", "x,y\n1,2,\n3,4,\n", XY, [("1", "2"), ("3", "4")], "end of 2 rows, the first at line 2"),
        ("a.csv", "x,y,z\n1,2,a\n3,4,b,\n", XY, [("1", "2"), ("3", "4")], "end of 1 row, the first at line 3"),
        ("a.csv", "x,y\n1,2\n3,4,\n", {**XY, "quoting": "excel"}, [("1", "2"), ("3", "4")], ""),
        ("a.csv", "No.,Text,Label\n1,a,b", {"inputs": 1, "targets": 2}, [("a", "b")], "for a header"),
        ("a.csv", "question,answer\na,answer", {}, [("a", "answer")], "for a header"),
        ("a.csv", f"{LONG},Outcome\na,b", {}, [(LONG, "Outcome"), ("a", "b")], "for an example"),
        ("a.csv", "Say why.,Stars\na,5", {}, [("Say why.", "Stars"), ("a", "5")], "for an example"),
        ("a.csv", "Say why.,label\na,b", {}, [("Say why.", "label"), ("a", "b")], "for an example"),
        ("a.csv", "Say why.,Mood\n" + "a,b\n" * 6, {}, [("Say why.", "Mood"), *[("a", "b")] * 6], "for an example"),
        ("a.tsv", f"{LONG}\tgood\nb\tgood", {}, [(LONG, "good"), ("b", "good")], ""),
        ("a.tsv", f"{LONG}\t{LONG}\na\tb", {}, [(LONG, LONG), ("a", "b")], ""),
        ("a.tsv", "Why\tquestion\nHow\tquestion", {}, [("Why", "question"), ("How", "question")], ""),
        ("a.csv", b"1,2\n\x93ok\x94,3", {}, [("1", "2"), ("“ok”", "3")], "line 2: byte 0x93"),
        ("a.csv", "1,Привет".encode("cp1251"), {"encoding": "cp1251"}, [("1", "Привет")], ""),
        ("a.csv", "1,2\n3,\n,4", {"missing": "skip"}, [("1", "2")], "left out 2 rows with an empty cell"),
        ("a.tsv", " 1\u2028\x0c \t\n", {}, [(" 1\u2028\x0c ", "")], "kept 1 row with an empty cell"),
        ("a", "A:b c: d\n", {"pattern": "{x}:{y} {z}", "inputs": "z", "targets": "x"}, [("c: d", "A")], ""),
    ],
)
def test_what_is_assumed_is_said(save, capsys, name, content, options, expected, said):
    assert pairs(save(name, content), **options) == expected
    printed = capsys.readouterr().err
    assert said in printed if said else not printed


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.tsv", "1\t2\n3\t4\n5 6\n", {}, r"a\.tsv, line 3: expected 2 tab-separated fields, found 1"),
        ("a.tsv", "1 2\n3\t4\n5\t6\n", {}, r"a\.tsv, line 1: expected 2 .* found 1"),
        ("a.tsv", "1\t2\t3\n4\t5\n6\t7\n", {}, r"a\.tsv, line 1: expected 2 .* found 3"),
        ("a.tsv", "1\t2\n3\t4\t5\n", {}, r"a\.tsv, line 2: expected 2 .* found 3"),
        ("a.tsv", "1\t2\t3\n", {}, "line 1 has 3 fields. Set inputs and targets"),
        ("a.csv", "text,label,notes\ngood,pos,\nslow, dull,neg,\n", {"inputs": 0, "targets": 1}, "line 3: expected 3"),
        ("a.tsv", "x\ty\tz\na\tb\t\nc\td\te\t\n", XY, "line 3: expected 3 .* found 4"),
        ("a.csv", "x,y,z,\na,b,c,,\nd,e,f,,\ng,h,,\n", XY, "line 2: expected 4 .* found 5"),
        ("a.tsv", "1,2\n", {}, "Set separator"),
        ("a.csv", 'text,label\n"a\nb",c\nd,e,f\n', {}, "line 4: expected 2 comma-separated fields, found 3"),
        ("a.csv", '1,2\n"3,4\n5,6\n', {}, "line 2: a quote opens a cell.*quoting='none'"),
        ("a.csv", '1,2\n"3,4\n5 "6",7\n', {}, "line 2: a quote opens a cell"),
        ("a.csv", "1,5;2\n3,5;4\n", {}, "separator=';'"),
        ("a.csv", "On,1 May\ntext,label\na,b", {}, "line 2 looks like a header.*header=2"),
        ("a.csv", "text,label\na,b", {"inputs": "txet", "targets": "label"}, "no column 'txet'.*Did you mean 'text'"),
        ("a.csv", "x,x,y\n1,2,3", {"inputs": "x", "targets": "y"}, r"'x' at the positions \[0, 1\]"),
        ("a.csv", "text,label\na,b", {"inputs": "label"}, "Set targets to choose"),
        ("a.csv", "1,2", {"inputs": 0, "targets": 2}, "no column 2"),
        ("a.csv", "1,2", {"header": 5}, "nothing at line 5"),
        ("a.csv", "1,é\n".encode() + b"2,\xe9", {}, "line 2: byte 0xE9 .*set encoding"),
        ("a.csv", "1,Привет".encode("cp1251"), {}, "line 1: byte 0xCF .*set encoding"),
        ("a.csv", b"1,2\n3,\xe9", {"encoding": "utf-8"}, "line 2 isn't valid utf-8"),
        ("a.csv", "1,2\n3,4\0", {}, "line 2: a zero byte"),
        ("a.csv.gz", gzip.compress(b"1,2\n" * 99, mtime=0)[:-9], {}, r"Can't read .*a\.csv\.gz"),
        ("a.xls", b"\xd0\xcf\x11\xe0", {}, "old or locked Excel"),
        ("a", "A:b c\nd\n", {"pattern": "{x}:{y}"}, "line 2: 'd' doesn't fit"),
        ("a", "a", {"pattern": "{x}{y}"}, "pattern needs"),
        ("a", "a", {"seperator": ";"}, "Did you mean 'separator'"),
        ("a", "a", {"encoding": "klingon"}, "no encoding"),
        ("a", "a", {"header": 0}, "line number from 1"),
    ],
)
def test_what_is_broken_is_refused(save, name, content, options, message):
    with pytest.raises(UserError, match=message):
        pairs(save(name, content), **options)


def test_limits_on_cells_and_lines(save):
    longest, stated = "x" * table.MAX_CELL_CHARACTERS, {"separator": ",", "header": False}
    assert pairs(save("a.csv", f'"{longest}",1'), **stated) == [(longest, "1")]
    for quoting in ("excel", "none"):
        with pytest.raises(UserError, match=r"line 2: .*limit of 10,000,000"):
            pairs(save("a.csv", f"1,2\n{longest}x,1"), quoting=quoting, **stated)
    with pytest.raises(UserError, match="line 1 is over the limit"):
        pairs(save("a.tsv", b"x" * (table.MAX_LINE_CHARACTERS + 1)), encoding="ascii")


def test_public_data_as_a_user_would_read_it(data_dir, capsys):
    trec = pairs(data_dir / "trec/train_5500.label", "question", "coarse", pattern="{coarse}:{fine} {question}")
    assert len(trec) == 5452 and len({label for _, label in trec}) == 6 and "sisterðcity" in trec[65][0]
    assert "line 66: byte 0xF0" in capsys.readouterr().err
    for name, columns, count in [
        ("glue/MRPC/train.tsv", ("{#1 String} {#2 String}", "quality"), 3668),
        ("glue/STS-B/dev.tsv", ("sentence1", "score"), 1500),
        ("glue/QNLI/dev.tsv", ("sentence", "label"), 5463),
        ("glue/CoLA/dev.tsv", (3, 1), 1043),
        ("yelp/reference.0", (), 500),
        ("cnn_dailymail/train_sample.csv", ("summarize: {article}", "highlights"), 100),
        ("super_glue/WSC/val.jsonl", ("{text} {target.span1_text}", "label"), 104),
    ]:
        assert len(pairs(data_dir / name, *columns)) == count
    wmt = {"en": data_dir / "wmt/newstest2013.en", "de": data_dir / "wmt/newstest2013.de"}
    assert len(pairs(wmt, "translate: {en}", "de")) == 3000
