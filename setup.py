"""Builds the native kernels. Everything else is declared in setup.cfg."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("ipu_t5/nn/kernels/csrc")

# A plain shared library, which ctypes loads. Where it can't be built, the install goes on without it.
kernels = Extension(
    ".".join([*SOURCES.parts, "libt5"]),
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    libraries=["m"],
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-fno-wrapv", "-fopenmp"],
    extra_link_args=["-fopenmp"],
    optional=True,
)

setup(ext_modules=[kernels])
