"""Reads a job file.

The whole file is checked before any task starts, and every error names the file and the key.
"""

import contextlib
import difflib
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from gangline.launch._job.model import (
    MAX_TASKS,
    Job,
    LaunchError,
    Role,
    job_of_roles,
    resolve_command,
)
from gangline.launch._job.resources import check_amount

_MAX_BYTES = 1 << 20
_NAME = re.compile(r"[^\s/,.\x00-\x1f\x7f][^/,\x00-\x1f\x7f]{0,59}")
_EXPECTED = {
    "command": 'a list of strings, such as ["python", "train.py"]',
    "replicas": f"a whole number from 1 to {MAX_TASKS}",
    "dominant": "true or false",
    "restart": '"never", "on-failure" or "always"',
    "max_restarts": "a whole number, 0 or more",
    "resources": "a table of numbers, such as { cpu = 2, gpu = 0.5 }",
    "env": 'a table of strings, such as { SEED = "1" }',
    "group": "a string",
}
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Role)}


def read_job_file(path: Path) -> Job:
    with _at(str(path)):
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
            if len(data) > _MAX_BYTES:
                raise LaunchError("a job file may hold 1 MiB at most")
            document = tomllib.loads(data.decode("utf-8-sig"))
        except OSError as error:
            raise LaunchError(f"cannot read it: {error.strerror}") from None
        except UnicodeDecodeError as error:
            raise LaunchError(f"this is not UTF-8 text; save it as UTF-8 ({error})") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise LaunchError(f"this is not valid TOML: {error}") from None
        return _job(document)


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    """Puts `place`, a file or a key, in front of any `LaunchError` from the block."""
    try:
        yield
    except LaunchError as error:
        raise LaunchError(f"{place}: {error}") from None


def _job(document: dict[str, Any]) -> Job:
    _check_keys(document, {"roles"}, "")
    tables = document.get("roles")
    if not tables or not isinstance(tables, dict):
        raise LaunchError("roles: a job needs at least one [roles.NAME] table")
    roles = {name: _role(name, table) for name, table in tables.items()}
    if (total := sum(role.replicas for role in roles.values())) > MAX_TASKS:
        raise LaunchError(f"roles: {total} replicas in all, but the limit is {MAX_TASKS}")
    job = job_of_roles(roles)
    for name, role in roles.items():
        for other in job.groups:
            if role.group and role.group != other and _folded(role.group) == _folded(other):
                raise LaunchError(
                    f"roles.{name}.group: {role.group!r} and {other!r} would be two groups; "
                    "spell them alike, or more differently"
                )
    return job


def _folded(name: str) -> str:
    """Normalises a name, so that two which look alike to a reader compare equal."""
    return unicodedata.normalize("NFKC", name).casefold().strip(" .")


def _role(name: str, table: Any) -> Role:
    key = f"roles.{name}"
    with _at("roles"):
        _check_name(name)
    if not isinstance(table, dict):
        raise LaunchError(f"{key}: expected a [{key}] table, not {table!r}")
    _check_keys(table, _EXPECTED, f"{key}.")
    if "command" not in table:
        raise LaunchError(f"{key}.command: missing; expected {_EXPECTED['command']}")
    for field, value in table.items():
        try:
            msgspec.convert(value, _TYPES[field])
        except msgspec.ValidationError:
            raise LaunchError(
                f"{key}.{field}: expected {_EXPECTED[field]}, not {value!r}"
            ) from None
    role = msgspec.convert(table, Role)
    _check_role(key, role)
    with _at(f"{key}.command"):
        return msgspec.structs.replace(role, command=resolve_command(role.command, role.env))


def _check_role(key: str, role: Role) -> None:
    if role.dominant and role.restart == "always":
        raise LaunchError(
            f"{key}.restart: a role that always restarts never ends, so it cannot be dominant; "
            'use "on-failure"'
        )
    if role.restart == "never" and role.max_restarts:
        raise LaunchError(f'{key}.max_restarts: has no effect unless restart = "on-failure"')
    if role.group is not None:
        with _at(f"{key}.group"):
            _check_name(role.group)
    for kind, amount in role.resources.items():
        with _at(f"{key}.resources.{kind}"):
            check_amount(amount)
    for variable, value in role.env.items():
        if not variable or "=" in variable or "\0" in variable + value:
            raise LaunchError(f"{key}.env: {variable!r} = {value!r} cannot be in an environment")


def _check_keys(table: dict[str, Any], known: Collection[str], prefix: str) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
            raise LaunchError(f"{prefix}{key}: unknown key; {hint}")


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise LaunchError(
            f"{name!r} cannot be a name: use 1 to 60 characters, without a slash, a comma or a "
            "leading dot or space"
        )
