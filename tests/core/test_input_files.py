"""Opening users' files, however they are compressed or encoded."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile

import pytest

from ipu_t5 import UserError, read_texts
from ipu_t5.checkpoints.gin_parser import read_text
from ipu_t5.core import input_files
from ipu_t5.data.text_files import read_lines

CODE_PAGES = [
    ("cp1252", "Schöne Grüße aus Köln, für 5 €"),
    ("cp1252", "It’s fine, and costs £5"),  # noqa: RUF001
    ("cp1250", "Dziękuję bardzo, zła jakość"),
    ("cp1251", "Спасибо большое, плохое качество"),
    ("shift_jis", "これは日本語のテストです"),
]


def zipped(content, names=("data/", "data/a.txt", "__MACOSX/._a.txt")):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return stream.getvalue()


@pytest.fixture(
    params=[read_texts, read_lines, lambda path: read_text(path).splitlines()], ids=["texts", "lines", "gin"]
)
def read(request, tmp_path):
    """Saves bytes, and returns the lines that one of the readers finds in them."""

    def saved_and_read(content, name="a"):
        (tmp_path / name).write_bytes(content)
        return request.param(tmp_path / name)

    return saved_and_read


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zipped])
def test_compression_is_told_by_content(read, compress):
    for name in ("a", "a.txt.gz"):
        assert read(compress("café\r\nb".encode("utf-16")), name) == ["café", "b"]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, lambda text: zipped(text, ["a"])])
def test_a_damaged_or_vast_file_is_refused(read, compress, monkeypatch):
    content = compress(b"a line\n" * 100_000)
    for damaged in (content[:-12], content[:20] + b"\xff" * 150 + content[170:]):
        with pytest.raises(UserError, match="Copy it again"):
            read(damaged)
    monkeypatch.setattr(input_files, "ALWAYS_ALLOWED_BYTES", 500_000)
    with pytest.raises(UserError, match="expands beyond the limit"):
        read(content)


def test_a_zip_of_several_files_is_refused(read):
    with pytest.raises(UserError, match=r"zip of 2 files, \['train', 'test'\]"):
        read(zipped(b"a", ["train", "test"]))


@pytest.mark.parametrize("text", ["é", "\x1b[31mred", "a ~{<:Ky2;S{#,~}", '<meta charset="iso-8859-1"> café', "😀"])
def test_utf8_is_read_in_silence(read, text, capsys):
    assert read(text.encode()) == [text]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("encoding", "text"), CODE_PAGES)
def test_a_code_page_is_named_or_else_asked_for(read, encoding, text, capsys):
    if sys.version_info < (3, 10):
        with pytest.raises(UserError, match="as UTF-8"):
            read(text.encode(encoding))
    else:
        assert read(text.encode(encoding)) == [text]
        assert "is read as cp" in capsys.readouterr().err


def test_the_sample_is_bounded_and_starts_where_ascii_ends(read, monkeypatch):
    samples = []
    monkeypatch.setattr(input_files, "_detect_encoding", lambda sample: samples.append(sample) or "cp1252")
    assert read((b"a" * 999 + b"\n") * 1000 + (b"\xe9" * 999 + b"\n") * 1000)[-1] == "é" * 999
    assert all(b"\xe9" in sample and len(sample) < 200_000 for sample in samples) and samples


def test_bytes_that_go_against_the_sample_are_refused_by_line(read):
    with pytest.raises(UserError, match=r"line 301 isn't UTF-8, nor line 303\..* as UTF-8"):
        read(("é" * 500 + "\n").encode() * 300 + b"\xe9\nb\n\xe9\n")
