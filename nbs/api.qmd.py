"""---
title: API reference
description: Every name under `import neural_encoding as ne`
toc-depth: 2
code-overflow: wrap
---"""

# `make docs` runs this script, and what it prints is the page.
import ast
import dataclasses
import inspect
import re
from pathlib import Path
from textwrap import dedent

import neural_encoding as ne

SECTIONS = {
    "data": "Data",
    "models": "Models and runs",
    "features": "Feature spaces",
    "readouts": "Readouts",
    "solvers": "Estimators",
    "analysis": "Analysis",
    "actions": "From a run to files",
    "plots": "Plots",
    "study": "Studies",
    "report": "Reports",
}


def heading_of(function):
    """The signature as it is written, so with the comments on its parameters."""
    source = dedent(inspect.getsource(function))
    node = ast.parse(source).body[0]
    return "\n".join(source.splitlines()[node.lineno - 1 : node.body[0].lineno - 1]).removeprefix("def ").rstrip(":")


def setting(name, field):
    default = "" if field.is_required() else f"={field.get_default(call_default_factory=True)!r}"
    return f"    {name}{default}," + (f"  # {field.description}" if field.description else "")


def signature(name, thing):
    if inspect.isfunction(inspect.unwrap(thing)):
        return heading_of(thing)
    if (fields := getattr(thing, "__pydantic_fields__", None)) is not None:
        given = [one for one in dataclasses.fields(thing) if one.init]
        first = [setting(one.name, fields[one.name]) for one in given if not one.kw_only]
        rest = [setting(one.name, fields[one.name]) for one in given if one.kw_only]
        return "\n".join([f"{name}(", *first, *["    *,"] * bool(rest), *rest, ")"])
    if inspect.isfunction(thing.__init__) and Path(thing.__init__.__code__.co_filename).is_file():
        return heading_of(thing.__init__).replace("__init__", name, 1)
    if issubclass(thing, Warning):
        return name
    options = {"annotation_format": inspect.Format.STRING}
    return name + inspect.signature(thing, **options).format(max_width=100, quote_annotation_strings=False)


def entry(name, thing, level):
    code = re.sub(r"\(\s*?(\n)?\s*(self|cls)\b,?", "(", signature(name.rpartition(".")[2], thing), count=1)
    code = code.removesuffix(" -> None")
    print(f"{'#' * level} {name} {{#{name}}}\n\n```python\n{code.replace('( ', '(')}\n```\n")
    print(inspect.getdoc(thing) or "", end="\n\n")


def members(kind):
    """The documented methods and properties of the classes that users call, with those that they inherit."""
    for name, member in inspect.getmembers(kind):
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("neural_encoding")
        if is_ours and not name.startswith("_") and function.__doc__:
            yield name, function, isinstance(member, property)


def section_of(name):
    return SECTIONS.get(getattr(ne, name).__module__.split(".")[1], "Other")


# Each name has a heading of level 2, since those are what the site's search finds.
for section in [*SECTIONS.values(), "Other"]:
    print(f"# {section}\n")
    for name in sorted((name for name in ne.__all__ if section_of(name) == section), key=str.lower):
        entry(f"ne.{name}", thing := getattr(ne, name), 2)
        notebook = re.search(r"File to edit: .*?nbs/(.*\.ipynb)", inspect.getsource(inspect.getmodule(thing)))[1]
        print(f"[Explanation and source]({notebook})\n")
        is_part = section in ("Feature spaces", "Readouts") and thing not in (ne.ImageSpace, ne.Readout)
        for key, function, is_property in members(thing) if inspect.isclass(thing) and not is_part else ():
            if is_property:
                print(f"### ne.{name}.{key} {{#ne.{name}.{key}}}\n\n{inspect.getdoc(function)}\n")
            else:
                entry(f"ne.{name}.{key}", function, 3)
