"""Sphinx configuration for `make docs`. Document names are relative to the repository root."""

import inspect

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from scipy.sparse import sparray, spmatrix
from sphinx.addnodes import pending_xref

import bpformat.typing

# autodoc evaluates the type aliases, whose operands bpformat.typing imports only under TYPE_CHECKING.
vars(bpformat.typing).update(pd=pd, pa=pa, ds=ds, sparray=sparray, spmatrix=spmatrix)

project = "bpformat"
release = bpformat.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]

root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "spec/*.md"]
exclude_patterns = [".*", "build"]

html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4

default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The docstrings give the types, with shapes.
autosummary_generate = False  # Stub pages would be written to the source tree.
numpydoc_show_class_members = False  # autodoc lists them.
toc_object_entries_show_parents = "hide"


def skip_third_party_member(app, object_type, name, member, skip, options):
    """Skip the methods inherited from other libraries, whose docstrings link to those libraries' documentation."""
    if inspect.isroutine(member) and not (getattr(member, "__module__", None) or "").startswith("bpformat"):
        return True
    return None


def unlink_directories(app, doctree):
    """Render links to repository directories as text, because the HTML output has no page for them."""
    for link in list(doctree.findall(pending_xref)):
        if link["reftarget"].endswith("/"):
            link.replace_self(link.children)


def setup(app):
    app.connect("doctree-read", unlink_directories)
    app.connect("autodoc-skip-member", skip_third_party_member)
