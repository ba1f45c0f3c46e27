import sys

import pytest

from ipu_t5.data.tables import ColumnRequest, Options, read_rows, resolve_source, row_cache

needs_chardet = pytest.mark.skipif(sys.version_info < (3, 10), reason="Only Unicode is detected before Python 3.10")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(row_cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes just as they are, and returns the path."""

    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def pairs(source, inputs=None, targets=None, lenient=False, **options):
    request = ColumnRequest({"inputs": inputs, "targets": targets}, Options.from_keywords(**options), lenient=lenient)
    return list(read_rows(resolve_source(source), request, "The list"))
