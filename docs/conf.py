"""Sphinx's settings. ``sphinx-build docs build/site`` builds the manual as a site."""

import dmlx
from dmlx import names

project = "dmlx"
release = dmlx.__version__

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = "dmlx"
myst_heading_anchors = 4
default_role = "literal"

autodoc_typehints = "none"
numpydoc_show_class_members = False

# The API reference has a page for each public name, so a new name needs no entry here.
PUBLIC_NAMES = [
    *sorted(name for name in names.PUBLIC if name not in names.SUBMODULES),
    *(f"{module}.{name}" for module in names.SUBMODULES for name in getattr(dmlx, module).__all__),
]


def skip_inherited_plumbing(app, what, name, member, skip, options):
    """Leave out the methods that scikit-learn adds for metadata routing and output formats."""
    return True if name.endswith("_request") or name in ("get_metadata_routing", "set_output") else None


def write_reference(app):
    folder = app.srcdir / "reference"
    folder.mkdir(exist_ok=True)
    for name in PUBLIC_NAMES:
        module, _, member = f"dmlx.{name}".rpartition(".")
        is_class = member[0].isupper()
        directive = "autoclass" if is_class else "autofunction"
        has_methods = is_class and not member.endswith(("Error", "Warning"))
        options = "   :members:\n   :inherited-members:\n" if has_methods else ""
        page = f"{name}\n{'=' * len(name)}\n\n.. currentmodule:: {module}\n\n.. {directive}:: {member}\n{options}"
        (folder / f"{name}.rst").write_text(page, encoding="utf-8")
    index = "API reference\n=============\n\n.. toctree::\n   :maxdepth: 1\n\n"
    (folder / "index.rst").write_text(index + "".join(f"   {name}\n" for name in PUBLIC_NAMES), encoding="utf-8")


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("autodoc-skip-member", skip_inherited_plumbing)
