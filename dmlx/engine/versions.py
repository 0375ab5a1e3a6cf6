"""The versions of dmlx and of the libraries that can change rows or results, and how two processes differ in them."""

import hashlib
import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import dmlx
from dmlx.errors import RunError

# Each library's package name, and the module that it installs.
_LIBRARIES = {
    "DuckDB": "duckdb",
    "pyarrow": "pyarrow",
    "Numba": "numba",
    "NumPy": "numpy",
    "SciPy": "scipy",
    "pandas": "pandas",
    "scikit-learn": "sklearn",
}
_SEPARATOR = ", "


def dmlx_build() -> str:
    """Return dmlx's version with a digest of its sources, since two installations from git can share a version."""
    return f"dmlx {dmlx.__version__} (build {_source_digest()})"


def installation() -> str:
    """Return `dmlx_build`, followed by the versions of Python and the libraries.

    Python's patch release is left out, since it changes no result. A library's can: it may fix a wrong answer.
    """
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return _SEPARATOR.join([dmlx_build(), python, *(f"{package} {_version(package)}" for package in _LIBRARIES)])


def _version(package: str) -> str:
    """Return the loaded version, or else the installed one. Importing a library only to ask would be slow."""
    return getattr(sys.modules.get(_LIBRARIES[package]), "__version__", None) or _installed_version(package)


@cache
def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return import_module(_LIBRARIES[package]).__version__


@cache
def _source_digest() -> str:
    package = Path(dmlx.__file__).parent
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in package.rglob("[!.]*.py")):
        if "/." not in name:
            digest.update(name.encode() + (package / name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:8]


def require_same(expected: str, installations: Mapping[str, str]) -> None:
    """Raise a `RunError` that names the differences, if any of the places in `installations` is not as `expected`."""
    differing = {place: actual for place, actual in installations.items() if actual != expected}
    if not differing:
        return
    place, actual = next(iter(differing.items()))
    others = f" (one of {len(differing)} that differ)" if len(differing) > 1 else ""
    pairs = zip(actual.split(_SEPARATOR), expected.split(_SEPARATOR), strict=False)
    differences = [(theirs, ours) for theirs, ours in pairs if theirs != ours] or [(actual, expected)]
    theirs, ours = (" and ".join(side) for side in zip(*differences, strict=True))
    raise RunError(
        f"There is {theirs} on {place}{others}, but the client has {ours}. That can change rows and results. "
        f"Install {ours} on the whole cluster, from the same source, and restart its processes."
    )
