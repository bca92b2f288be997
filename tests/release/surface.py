"""Lists what programs and people can rely on: names, parameters, flags, variables and routes.

`python -m tests.release.surface` prints the list for the installed version. `surface.json` is that
output for the release, and changes only when a new release is made.
"""

import enum
import importlib
import inspect
import json
import re
import subprocess
import sys
import typing

import msgspec
import typer.main

import gangline
from gangline import cli

MODULES = [
    "gangline",
    "gangline.aio",
    "gangline.cli",
    "gangline.cuda",
    "gangline.elastic",
    "gangline.launch",
    "gangline.lightgbm",
    "gangline.ray",
    "gangline.spark",
    "gangline.torch",
    "gangline_coord",
    "gangline_coord.core",
    "gangline_coord.server",
]
NEED_EXTRAS = ["gangline.lightgbm", "gangline.ray", "gangline.spark", "gangline.torch"]
PROTOCOL = ["access", "codec", "limits", "messages", "status", "text"]


def parameters(function):
    """Returns the parameters as they would be written, without annotations."""
    signature = inspect.signature(function)
    shown = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(text.startswith("*") for text in shown):
            shown.append("*")
        shown.append(str(each.replace(annotation=each.empty)))
    return shown


def describe(name, value):
    """Yields (name, description) for a public object and for its public attributes."""
    if inspect.isfunction(value):
        yield name, parameters(value)
        if inspect.iscoroutinefunction(value):
            yield f"{name} is a coroutine", True
    elif not inspect.isclass(value) or issubclass(value, enum.Enum):
        yield name, True
    elif issubclass(value, msgspec.Struct):
        yield name, [field.name for field in msgspec.structs.fields(value)]
    else:
        yield name, True
        ours = [base for base in value.__mro__ if base.__module__.startswith("gangline")]
        if issubclass(value, BaseException):
            yield from ((f"{name} is a {base.__name__}", True) for base in value.__mro__[1:-2])
        for attribute in sorted({key for base in ours for key in vars(base)}):
            made_by_users = attribute == "__init__" and value.__name__ != "Group"
            if made_by_users or not re.match(r"_(?!_a?(enter|exit)__|_[gs]etitem__)", attribute):
                yield from describe(f"{name}.{attribute}", inspect.getattr_static(value, attribute))


def names(module_name):
    module = importlib.import_module(module_name)
    public = getattr(module, "__all__", None)
    if public is None:
        source = inspect.getsource(module)
        public = re.findall(r"^(?:def |class )?([A-Za-z]\w*)(?: =|\(|:)", source, re.MULTILINE)
    found = (describe(name, getattr(module, name)) for name in public)
    return {name: description for each in found for name, description in each}


def flags():
    """The options of each command, each with the variable that can stand in for it."""
    commands = typer.main.get_command(cli._app).commands
    found = {
        f"{name} {flag}": option.envvar or True
        for name, command in commands.items()
        for option in command.params
        for flag in [*option.opts, *option.secondary_opts]
        if flag.startswith("-")
    }
    command = [sys.executable, "-m", "gangline", "serve", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return found | {f"serve {word}": True for word in re.findall(r"--[a-z-]+|GANGLINE_\w+", text)}


def settings():
    keywords = typing.get_args(typing.get_type_hints(gangline.join)["settings"])[0]
    return dict.fromkeys(keywords.__annotations__, True)


def parts():
    """Maps the name of each part of the surface to a function that describes it."""
    modules = [*MODULES, *(f"gangline_coord.protocol.{name}" for name in PROTOCOL)]
    return {"flags": flags, "settings": settings} | {m: lambda m=m: names(m) for m in modules}


if __name__ == "__main__":
    sections = [
        f" {json.dumps(part)}: {{\n"
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in read().items())
        + "\n }"
        for part, read in parts().items()
    ]
    print("{\n" + ",\n".join(sections) + "\n}")
