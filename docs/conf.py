"""Sphinx configuration. The pages are plain Markdown, so the hooks below add the navigation and the API links."""

import inspect
import re

from docutils import nodes
from sphinx import addnodes
from sphinx.util.inspect import stringify_signature

import latentia

project = "latentia"
version = release = latentia.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
highlight_language = "text"  # For indented blocks, which hold formulas.
default_role = "literal"
smartquotes_action = "D"  # Dashes only: quoted text in docstrings is code.
myst_heading_anchors = 3

add_module_names = False
autodoc_member_order = "alphabetical"
autodoc_typehints = "none"  # The docstrings give the types, with their shapes.
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]  # The default style cannot list several names on a line.
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"latentia {version}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_copy_source = html_show_copyright = False


def append_navigation(app, document_name, source):
    """Make each section of the home page a group in the sidebar, with the pages that begin the rows of its table."""
    if document_name != "index":
        return
    for section in source[0].split("\n## ")[1:]:
        if pages := re.findall(r"^\| \[(.+?)\]\((.+?)\.(?:md|rst)\)", section, re.MULTILINE):
            entries = [f"{title} <{path}>" for title, path in pages]
            lines = ["```{toctree}", ":hidden:", f":caption: {section.splitlines()[0]}", *entries, "```"]
            source[0] += "\n" + "\n".join(lines) + "\n"


def link_public_names(app, doctree):
    """Link code such as `lt.fit(...)` to the reference. A name that the reference lacks is a warning."""
    for literal in list(doctree.findall(nodes.literal)):
        match = re.match(r"lt\.(\w+)", literal.astext())
        if match and not isinstance(literal.parent, nodes.title | nodes.reference | nodes.inline):
            link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=f"latentia.{match[1]}", refwarn=True)
            literal.replace_self(link)
            link.append(literal)


def format_constructor(app, kind, name, value, options, signature, return_annotation):
    """Show the arguments of `__init__` where autodoc chose those of a `__new__` that only selects a subclass."""
    if kind == "class" and signature and signature.startswith("(*"):
        return stringify_signature(inspect.signature(value), show_annotation=False), None
    return None


def setup(app):
    app.connect("autodoc-process-signature", format_constructor)
    app.connect("source-read", append_navigation)
    app.connect("doctree-read", link_public_names)
