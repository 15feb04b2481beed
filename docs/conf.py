"""Settings of the docs site, which `scripts/docs` builds."""

import paramgroups

project, release = "paramgroups", paramgroups.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", f"paramgroups {release}"
html_static_path, html_css_files = ["static"], ["site.css"]
html_show_copyright = html_show_sourcelink = False
myst_heading_anchors = 3
smartquotes = False  # it would turn --plot into a dash
default_role = "literal"  # docstrings put code between single backticks
autodoc_member_order, autodoc_typehints = "bysource", "none"
toc_object_entries_show_parents, add_module_names = "hide", False
