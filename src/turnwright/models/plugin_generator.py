"""Generation of a plugin package from a syntax, for a user to edit and install."""

import re
from dataclasses import MISSING, fields, is_dataclass

from turnwright.models.plugins import ENTRY_POINTS
from turnwright.parser.compiled_syntax import iter_markers
from turnwright.types.syntax import Syntax

_WIDTH = 100
_MODULE = '''\
"""A family for Turnwright, as derived from a checkpoint's template. Edit it as you need."""

from turnwright import {imports}

SYNTAX = {syntax}
# A checkpoint belongs to this family if its template contains all of these.
MARKERS = {markers}

FAMILY = Family(
    name={name!r},
    models={models!r},
    fit=lambda checkpoint, settings: template_format(checkpoint, SYNTAX),
    knows_template=lambda template: all(marker in template for marker in MARKERS),
    syntax=SYNTAX,
)
'''
_PROJECT = """\
[project]
name = "turnwright-{name}"
version = "0.1"

[project.entry-points."{group}"]
{name} = "{module}:FAMILY"

[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[tool.setuptools]
py-modules = ["{module}"]
"""


def generate_plugin_files(syntax: Syntax, models: str, template: str) -> dict[str, str]:
    """Return the text of each plugin file, by file name. The family name is derived from `models`."""
    name = "-".join(re.findall("[a-z0-9]+", models.rpartition("/")[2].lower())) or "derived"
    module = f"turnwright_{name.replace('-', '_')}"
    tags = re.findall(r"<[^<>\s]+>|\[/?\w+\]", " ".join((*iter_markers(syntax), *syntax.stops)))
    # If `template` contains none of the tags literally, its longest line identifies it.
    markers = tuple(tag for tag in dict.fromkeys(tags) if tag in template) or (
        max(template.split("\n"), key=len),
    )
    imports = ", ".join(sorted({"Family", *_collect_class_names(syntax), "template_format"}))
    return {
        f"{module}.py": _MODULE.format(
            imports=imports,
            syntax=to_python_source(syntax),
            markers=to_python_source(markers),
            name=name,
            models=models,
        ),
        "pyproject.toml": _PROJECT.format(name=name, module=module, group=ENTRY_POINTS),
    }


def to_python_source(value: object, indent: str = "") -> str:
    """Return a Python expression that reconstructs `value`, omitting fields that have their defaults."""
    inner = indent + "    "
    if is_dataclass(value):
        prefix = f"{type(value).__name__}("
        items = [
            f"{name}={to_python_source(member, inner)}" for name, member in _list_non_default_fields(value)
        ]
    elif isinstance(value, tuple):
        prefix, items = "(", [to_python_source(item, inner) for item in value]
    else:
        return repr(value)
    line = f"{prefix}{', '.join(items)}{',' if prefix == '(' and len(items) == 1 else ''})"
    if "\n" not in line and len(indent + line) <= _WIDTH:
        return line
    return prefix + "".join(f"\n{inner}{item}," for item in items) + f"\n{indent})"


def _list_non_default_fields(value: object) -> list[tuple[str, object]]:
    assert is_dataclass(value)
    defaults = {
        f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(value)
    }
    return [(name, getattr(value, name)) for name in defaults if getattr(value, name) != defaults[name]]


def _collect_class_names(value: object) -> set[str]:
    if is_dataclass(value):
        return {type(value).__name__}.union(
            *(_collect_class_names(member) for _, member in _list_non_default_fields(value))
        )
    return set().union(*map(_collect_class_names, value)) if isinstance(value, tuple) else set()
