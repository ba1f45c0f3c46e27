"""Starting beside triton, and beside a tensorflow-text for another TensorFlow. Folders stand in for their wheels."""

import importlib.util
import sys
import types

import pytest

from ipu_t5 import UserError
from ipu_t5.core import tensorflow
from ipu_t5.core.triton import prevent_llvm_clash

GLOBAL_SYMBOLS = "tensorflow.python.pywrap_dlopen_global_flags"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package of one module first on the path, and leaves `sys.modules` as it was afterwards."""

    def write(name, version, source=""):
        (tmp_path / f"{name}.py").write_text(source)
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        for module in (name, GLOBAL_SYMBOLS):
            monkeypatch.setitem(sys.modules, module, None)
            del sys.modules[module]

    return write


def test_a_tensorflow_that_has_yet_to_load_wont_share_its_symbols(install):
    install("triton", "3.7.1")
    prevent_llvm_clash()
    assert "triton" not in sys.modules and importlib.import_module("triton")
    with pytest.raises(ImportError, match="halted"):
        importlib.import_module(GLOBAL_SYMBOLS)


@pytest.mark.parametrize(("version", "is_hidden"), [("3.6.0", False), ("3.7.1", True), ("3.10.0", True)])
def test_after_a_tensorflow_that_shares_them_only_a_triton_that_would_crash_is_hidden(install, version, is_hidden):
    install("triton", version)
    sys.modules[GLOBAL_SYMBOLS] = types.ModuleType(GLOBAL_SYMBOLS)
    prevent_llvm_clash()
    assert (importlib.util.find_spec("triton") is None) == is_hidden


def test_a_tensorflow_text_for_another_tensorflow_is_named_with_its_remedy(install):
    install("tensorflow_text", "2.5.0", "raise OSError('undefined symbol')")
    version = tensorflow.tf.__version__
    series = version.rpartition(".")[0]
    with pytest.raises(UserError, match=f'2.5.0 .* TensorFlow {version}.*pip install "tensorflow-text=={series}'):
        tensorflow._check_tensorflow_text()


def test_a_matching_tensorflow_text_that_fails_gives_its_own_error(install):
    install("tensorflow_text", tensorflow.tf.__version__, "raise OSError('damaged')")
    with pytest.raises(OSError, match="damaged"):
        tensorflow._check_tensorflow_text()
