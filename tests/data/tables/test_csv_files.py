"""Reading CSV and TSV files, however they were saved."""

import codecs
import csv
import gzip

import pandas
import pytest

from ipu_t5 import UserError
from ipu_t5.core import input_files
from ipu_t5.data.tables import table
from tests.data.tables.conftest import needs_chardet, pairs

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
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "escaped quotes": CLEAN.replace('""', '\\"'),
    "a note at the side": CLEAN.replace("\n", ",,\n").replace("two,,", "two").replace("1.0,,", "1.0,,check"),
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


REVIEWS = [(f"The parcel came {days} days late.", "bad" if days % 2 else "fine") for days in range(8)]
SENTENCES = [(f"The parcel came {days} days late.", f"Das Paket kam {days} Tage zu spät.") for days in range(8)]
WORDS = [("dog", "Hund"), ("cat", "Katze"), ("answer", "Antwort"), ("house", "Haus")]
SCORES = [(text, str(number)) for number, (text, _) in enumerate(REVIEWS)]


def joined(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
@pytest.mark.parametrize(
    ("header", "rows"),
    [
        *((header, REVIEWS) for header in [(), ("text", "label"), ("Feedback", "Outcome"), ("Kommentar", "Urteil")]),
        *((header, SENTENCES) for header in [(), ("en", "de"), ("English", "German"), ("en_text", "de_text")]),
        *((header, WORDS) for header in [(), ("word", "translation"), ("english", "german")]),
        *((header, SCORES) for header in [(), ("Bewertung", "Sterne")]),
        (("Customer comment", "Why?"), REVIEWS),
        (("文本", "标签"), REVIEWS),
        (("informal", "formal"), SENTENCES),
        ((), [("Fine", "fine"), *REVIEWS]),
        ((), WORDS * 3),
        ((), [("what came late last week", "other"), *REVIEWS]),
        ((), [("It was neither early nor late.", "other"), *REVIEWS]),
        ((), [(f"input {number}", f"output {number}") for number in range(5)]),
        ((), [("wake_up", "wakeUp"), ("go_on", "goOn"), ("sit_down", "sitDown")]),
        ((), [("Why", "question"), ("How", "question")]),
    ],
)
def test_ordinary_files_need_no_option_and_print_nothing(save, capsys, name, separator, header, rows):
    assert pairs(save(name, joined([header, *rows] if header else rows, separator))) == rows
    assert not capsys.readouterr().err


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sep": ";"},
        {"sep": "\t"},
        {"quoting": csv.QUOTE_ALL},
        {"quoting": csv.QUOTE_ALL, "doublequote": False, "escapechar": "\\"},
        {"doublequote": False, "escapechar": "\\"},
        *({"compression": kind} for kind in ("gzip", "bz2", "xz", "zip")),
    ],
    ids=str,
)
def test_what_pandas_saves(tmp_path, options, index):
    rows = [("Hi Ann,\nit is late, again.\nBye, Bo", "bad"), ('Say "hi", in C:\\new', "fine"), *REVIEWS]
    pandas.DataFrame(rows, columns=["Kommentar", "Urteil"]).to_csv(tmp_path / "a.csv", index=index, **options)
    assert pairs(tmp_path / "a.csv") == pairs(tmp_path / "a.csv", "Kommentar", "Urteil") == rows


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.tsv", "The cat sat down.\tyes\n", {}, [("The cat sat down.", "yes")]),
        ("a.tsv", "aa\tbb\ncat\tKatze", {"header": "true"}, [("cat", "Katze")]),
        ("a.tsv", "text\tlabel\na\tb", {"header": False}, [("text", "label"), ("a", "b")]),
        ("a.csv", "label,text\nb,a", {}, [("a", "b")]),
        ("a.csv", "label,Kommentar\n" + joined(row[::-1] for row in REVIEWS), {}, REVIEWS),
        ("a.csv", "id,target,input\n1,b,a", {}, [("a", "b")]),
        ("a.csv", "id,text,label\n1,a,b", {}, [("a", "b")]),
        ("a.csv", ",0,1\n0,a,b\n1,c,d", {}, [("a", "b"), ("c", "d")]),
        ("a.csv", "1,b,a", {"header": "id,y,x", "inputs": "q: {x}", "targets": "y"}, [("q: a", "b")]),
        ("a.csv", "1,b,a", {"inputs": "{2} {0}", "targets": "1"}, [("a 1", "b")]),
        ("a.csv", "By,me\nx,y\na,b", XY, [("a", "b")]),
        ("a.csv", '"By" me\ntext,label\na,b', {"header": 2}, [("a", "b")]),
        ("a.csv", "Review Text,y\na,b", {"inputs": "review_text", "targets": '{"y": "{y}"}'}, [("a", '{"y": "b"}')]),
        ("a.tsv", '"Hi\t1\nhe "said" so"\t2\n', {}, [('"Hi', "1"), ('he "said" so"', "2")]),
        ("a.tsv", '"Hi\t1\nthere"\t2\n', {}, [('"Hi', "1"), ('there"', "2")]),
        ("a.tsv", '"Hi"\t1\nthere\t2\n', {}, [('"Hi"', "1"), ("there", "2")]),
        ("a.tsv", '"Hi"\t"1"\n"there"\t"2"\n', {}, [("Hi", "1"), ("there", "2")]),
        ("a.tsv", '"Hi, you"\t1\nthere\t2\n', {}, [("Hi, you", "1"), ("there", "2")]),
        ("a.tsv", '"Hi, you"\t1\nso, go\t2\n', {}, [('"Hi, you"', "1"), ("so, go", "2")]),
        ("a.tsv", 'a \\"b\\" c\t1\n', {}, [('a \\"b\\" c', "1")]),
        ("a.csv", '"a \\"b\\"\\n c",1\n', {}, [('a "b"\\n c', "1")]),
        ("a.csv", '"a \\""b\\"" c",1\n"C:\\",2', {}, [('a \\"b\\" c', "1"), ("C:\\", "2")]),
        ("a.csv", '"A.\nB, c.",1\n', {}, [("A.\nB, c.", "1")]),
        ("a.csv", '"Paid 1,000\nthanks",1\n', {}, [("Paid 1,000\nthanks", "1")]),
        ("a.csv", '"f(a,b)\ng()",1\n"h(c,d)",2', {}, [("f(a,b)\ng()", "1"), ("h(c,d)", "2")]),
        ("a.csv", "1,2,\n3,4,\n", {}, [("1", "2"), ("3", "4")]),
        ("a.csv", "x,y,z,\n1,2,,\n3,4,5,\n", XY, [("1", "2"), ("3", "4")]),
        ("a.csv", "x,y\n1,2,\n3,4,\n", XY, [("1", "2"), ("3", "4")]),
        ("a.csv", "x,y\n1,a\n3,a,\n", XY, [("1", "a"), ("3", "a")]),
        ("a.csv", "x,y,z\n1,2,3\n,,note\n", XY, [("1", "2")]),
        ("a.csv", b"x,y,z\n1,2,\xe9", {**XY, "encoding": "utf-8"}, [("1", "2")]),
        ("a.csv", "x,y,z\n1,2,#N/A", XY, [("1", "2")]),
        ("a.csv", "x,y,z\na,b,\n", {"inputs": "{x} {z}", "targets": "y"}, [("a ", "b")]),
        ("a.csv", "x,y\na,1.0\nb,\nc,-2.0", {"missing": "skip"}, [("a", "1"), ("c", "-2")]),
        ("a.csv", "x,y\na,1.0\nb,\nc,2.5", {"missing": "skip"}, [("a", "1.0"), ("c", "2.5")]),
        ("a.csv", "x,y\na,1.0\nc,2.0", {}, [("a", "1.0"), ("c", "2.0")]),
        ("a.csv", "No.,Text,Label\n1,a,b", {"inputs": 1, "targets": 2}, [("a", "b")]),
        ("a.csv", "question,answer\na,answer", {}, [("a", "answer")]),
        ("a.tsv", f"{LONG}\tgood\nb\tgood", {}, [(LONG, "good"), ("b", "good")]),
        ("a.tsv", f"{LONG}\t{LONG}\na\tb", {}, [(LONG, LONG), ("a", "b")]),
        ("a.csv", "1,Привет".encode("cp1251"), {"encoding": "cp1251"}, [("1", "Привет")]),
        ("a.tsv", " 1\u2028\x0c \t\n", {"missing": "empty", "encoding": "utf-8"}, [(" 1\u2028\x0c ", "")]),
        ("a", "A:b c: d\n", {"pattern": "{x}:{y} {z}", "inputs": "z", "targets": "x"}, [("c: d", "A")]),
    ],
)
def test_what_can_be_told_is_read_without_a_warning(save, capsys, name, content, options, expected):
    assert pairs(save(name, content), **options) == expected
    assert "Warning" not in capsys.readouterr().err


SWAPPED = [row[::-1] for row in REVIEWS]
DITTO = [('"Wait for it', "bad"), ("Nice.", "fine"), ('A screen of 15"', "fine")]
JOINED = [("Wait for it,bad\nNice.,fine\nA screen of 15", "fine")]


def headed(header, rows):
    """A case of a first row that may be a header."""
    return "a.csv", joined([header, *rows]), "header=True", {"header": True}, rows, [header, *rows]


@pytest.mark.parametrize(
    ("name", "content", "advice", "options", "right", "guessed"),
    [
        headed(("Hello", "Hallo"), SENTENCES),
        headed(("Tier", "Laut"), [("dog", "woof"), ("cat", "miaow")]),
        headed(("word", "plural"), WORDS),
        headed(("Say why.", "Sterne"), SCORES),
        headed(("Say why.", "label"), WORDS),
        headed(("Say why.", "Mood"), REVIEWS),
        headed(("0", "1"), REVIEWS),
        ("a.tsv", joined(SWAPPED, "\t"), "inputs=1 and targets=0", {"inputs": 1, "targets": 0}, REVIEWS, SWAPPED),
        ("a.csv", "x,y\n" + joined(SWAPPED), "inputs='y'", {"inputs": "y", "targets": "x"}, REVIEWS, None),
        ("a.csv", joined(SWAPPED[:2]), "inputs=1", {"inputs": 1, "targets": 0}, REVIEWS[:2], SWAPPED[:2]),
        ("a.csv", "context,question\na,b", "targets=", {"inputs": 0, "targets": 1}, [("a", "b")], None),
        ("a.csv", joined(DITTO), "lines 1 to 3.*quoting='none'", {"quoting": "none"}, DITTO, JOINED),
        ("a.csv", joined(DITTO), "quoting='excel'", {"quoting": "excel"}, JOINED, JOINED),
        ("a.csv", '"a, b",1\n"c,1\nd",2', "lines 2 to 3", {"quoting": "excel"}, [("a, b", "1"), ("c,1\nd", "2")], None),
        ("a.tsv", '"a ""b"""\t1\n5" c\t2', "quoting=", {"quoting": "excel"}, [('a "b"', "1"), ('5" c', "2")], None),
        ("a.csv", "1,a\n2, b,\n", "quoting=", {"quoting": "excel"}, [("1", "a"), ("2", " b")], None),
        ("a.csv", "1,a\n2,\n", "line 2: column 1 is empty", {"missing": "skip"}, [("1", "a")], [("1", "a"), ("2", "")]),
        ("a.csv", "1,a\n ,b\n", "missing='empty'", {"missing": "empty"}, [("1", "a"), (" ", "b")], None),
        ("a.csv", "1,a\n2,#N/A\n", "Excel's error", {"missing": "skip"}, [("1", "a")], [("1", "a"), ("2", "#N/A")]),
    ],
)
def test_doubt_is_refused_with_the_option_that_settles_it(save, name, content, advice, options, right, guessed):
    file = save(name, content)
    with pytest.raises(UserError, match=advice):
        pairs(file)
    assert pairs(file, **options) == right
    went_on = pairs(file, lenient=True)
    assert went_on == guessed if guessed else went_on


def test_a_run_that_began_on_a_guess_keeps_its_rows(save):
    assert pairs(save("a.csv", joined([("Feedback", "Verdict"), *REVIEWS])), lenient=True)[0] == ("Feedback", "Verdict")
    assert pairs(save("a.csv", joined([("text", "Verdict"), *REVIEWS])), lenient=True) == REVIEWS


def test_several_bad_lines_are_named_whatever_is_wrong_with_each(save):
    lines = ["x,y", "a,b", "one", "a,b", "c,", '"d" e,f', "g,h,i", "a,b", *["j"] * 9]
    with pytest.raises(UserError, match=r"line 3: .*line 5: .*line 6: .*line 7: .*line 9: [^:]*: \S* There are more"):
        pairs(save("a.csv", "\n".join(lines)))


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.tsv", "1\t2\n3\t4\n5 6\n", {}, r"a\.tsv, line 3: expected 2 tab-separated fields, found 1"),
        ("a.tsv", "1 2\n3\t4\n5\t6\n", {}, r"a\.tsv, line 1: expected 2 .* found 1"),
        ("a.tsv", "1\t2\t3\n4\t5\n6\t7\n", {}, r"a\.tsv, line 1: expected 2 .* found 3"),
        ("a.tsv", "1\t2\n3\t4\t5\n", {}, r"a\.tsv, line 2: expected 2 .* found 3"),
        ("a.tsv", "1\t2\t3\n", {}, "has 3 fields in each line. Set inputs and targets"),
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
        ("a.csv", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "a.csv.* Save it as UTF-8 text, or set encoding"),
        ("a.csv", 'x,y\n"a\\",b\n"c" d\\"",e', XY, "line 3: a quote opens.*quoting='backslash'"),
        ("a.csv", "a," * 20_000 + "a", {}, "20,001 columns, over the limit of 20,000"),
        ("a.csv", b"1,2\n3,\xe9", {"encoding": "utf-8"}, "line 2: column 1 has the byte 0xE9.*set encoding"),
        ("a.csv", "1,2\n3,4\0", {"encoding": "utf-8"}, "line 2: a zero byte"),
        ("a.csv.gz", gzip.compress(b"1,2\n" * 99, mtime=0)[:-9], {}, r"Can't read .*a\.csv\.gz"),
        ("a.xls", b"\xd0\xcf\x11\xe0", {}, "old or locked Excel"),
        ("a.tar", b"a.csv".ljust(257, b"\0") + b"ustar\x0000", {}, "a tar archive"),
        ("a", "A:b c\nd\ne", {"pattern": "{x}:{y}"}, "line 2: 'd' doesn't fit.*line 3: 'e'"),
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
        pairs(save("a.tsv", b"x" * (input_files.MAX_LINE_CHARACTERS + 1)), encoding="ascii")


@needs_chardet
def test_public_data_as_a_user_would_read_it(data_dir, capsys):
    trec = pairs(data_dir / "trec/train_5500.label", "question", "coarse", pattern="{coarse}:{fine} {question}")
    assert len(trec) == 5452 and len({label for _, label in trec}) == 6
    assert "is read as cp125" in capsys.readouterr().err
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
    assert len(pairs(data_dir / "disfl_qa/dev.json", "disfluent", "original")) == 1000


def test_a_header_among_the_rows_is_no_example(save):
    assert pairs(save("a.csv", "text,label\na,x\nText, Label\ntext,y\n")) == [("a", "x"), ("text", "y")]
    with pytest.raises(UserError, match="line 3: the header comes again, with its columns in another order"):
        pairs(save("a.csv", "text,label\na,x\nlabel,text\ny,b\n"))


def test_a_header_in_a_script_without_spaces_is_not_taken_for_an_example(save):
    body = "".join(f"这个产品非常好用我很喜欢{n},这个产品非常好用{n}\n" for n in range(12))
    assert len(pairs(save("a.csv", body))) == 12
    with pytest.raises(UserError, match="may be a header"):
        pairs(save("a.csv", f"问题,答案\n{body}"))


@pytest.mark.parametrize("content", ["text,id\na,1\nb,2\n", "id,text\n1,a\n2,b\n", ",text\n0,a\n1,b\n"])
def test_row_numbers_are_not_taken_for_targets(save, content):
    with pytest.raises(UserError, match="but no targets"):
        pairs(save("a.csv", content))


def test_excels_errors_are_missing_in_other_languages_too(save):
    assert pairs(save("a.csv", "text;label\na;#NV\nb;#¡VALOR!\nc;x\n"), missing="skip") == [("c", "x")]


def test_a_long_column_of_whole_floats_reads_alike_with_a_gap_or_without(save):
    body = "text,label\n" + "a,1.0\n" * 10
    assert pairs(save("a.csv", body)) == pairs(save("b.csv", f"{body}b,\n"), missing="skip") == [("a", "1")] * 10


def test_commas_in_a_text_file_are_refused_for_the_separator(save):
    with pytest.raises(UserError, match="Set separator"):
        pairs(save("a.txt", "text,label\na b,x\nc d,y\n"))
