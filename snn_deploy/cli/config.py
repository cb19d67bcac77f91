"""`--config FILE`: a TOML file stands for flags, as if they were typed before the others."""

import json
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

from snn_deploy.messages.errors import DeployError
from snn_deploy.plugins.registry import options_by_target

MAX_BYTES = 2**20
VERSION = 1


@dataclass(frozen=True)
class Config:
    """`values` are for one command: those at the top of the file, and over them those of its own table."""

    path: Path
    values: Mapping[str, Any]

    def words(self, parameters: Iterable[Any]) -> list[str]:
        """The command line for those of the options that the file sets. The rest is for other commands."""
        options = (each for each in parameters if each.param_type_name == "option")
        return [word for option in options for key in self._keys(option) for word in self._words(option, key)]

    def arguments(self, parameters: Iterable[Any]) -> dict[str, Any]:
        """Defaults for what has no flag, such as MODEL."""
        found: dict[str, Any] = {}
        for argument in (each for each in parameters if each.param_type_name == "argument"):
            for key in self._keys(argument):
                texts = self._texts(key)
                found[argument.name] = ",".join(texts) if argument.nargs == 1 else texts
        return found

    def under(self, data: object) -> "Config":
        """Without what belongs to its own data, or stands in for it, if other `data` overrides that."""
        if data is None or data == self.values.get("data"):
            return self
        outdated = "labels" if "data" in self.values else "input-shape"
        return Config(self.path, {key: value for key, value in self.values.items() if key != outdated})

    def _keys(self, parameter: Any) -> list[str]:
        return [key for key in keys_of(parameter) if key in self.values]

    def _words(self, option: Any, key: str) -> list[str]:
        flag, value = option.opts[0], self.values[key]
        if option.is_flag:
            if not isinstance(value, bool):
                raise DeployError(f"{key} in {self.path} must be true or false, without quotes")
            is_on = value != (f"--{key}" in option.secondary_opts)  # `static` is not `temporal`
            return [flag] if is_on else option.secondary_opts[:1]
        if option.multiple:
            is_table = isinstance(value, Mapping)
            return [
                word for text in (_pairs(value) if is_table else self._texts(key)) for word in (flag, text)
            ]
        texts = self._texts(key)
        if option.nargs == 1:
            return [flag, ",".join(texts)]
        if len(texts) != option.nargs:
            raise DeployError(f"{key} in {self.path} must be a list of {option.nargs} values")
        return [flag, *texts]

    def _texts(self, key: str) -> list[str]:
        value = self.values[key]
        items = value if isinstance(value, list) else [value]
        if not all(type(item) in (str, int, float) for item in items):
            raise DeployError(f"{key} in {self.path} must be text in quotes, a number, or a list of those")
        if any(isinstance(item, str) and set(item) & set("\0\b\t\n\f\r") for item in items):
            raise DeployError(
                f"{key} in {self.path} holds a control character. "
                "A backslash between double quotes makes one, so write paths between single quotes"
            )
        return list(map(str, items))


def keys_of(parameter: Any) -> list[str]:
    flags = (*parameter.opts, *parameter.secondary_opts)
    return [_key(flag.lstrip("-")) for flag in flags if flag != "--config"]


def values_of(flags: Collection[str], args: list[str]) -> list[str]:
    """What follows any of `flags`, found before `args` can be parsed."""
    words = [part for word in args for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return [after for word, after in pairwise(words) if word in flags]


def read_config(path: Path, command: str, commands: Mapping[str, Any]) -> Config:
    """A key that no command and no target has is an error, so that no misspelt flag goes unheeded."""
    values = _normalised(_parsed(path), path)
    if (version := values.pop("version", VERSION)) != VERSION:
        raise DeployError(f"{path} has version {version}, and we read {VERSION}; upgrade snn-deploy")
    keys = {name: {key for each in found.params for key in keys_of(each)} for name, found in commands.items()}
    tables = {name: values.pop(name) for name in commands if isinstance(values.get(name), dict)}
    tables = {name: _normalised(table, path) for name, table in tables.items()}
    _check_keys(values, set().union(*keys.values()), str(path))
    for name, table in tables.items():
        _check_keys(table, keys[name], f"[{name}] of {path}")
    own = tables.get(command, {})
    return Config(path, {**Config(path, values).under(own.get("data")).values, **own})


def as_toml(shared: Mapping[str, Any], tables: Mapping[str, Mapping[str, Any]]) -> str:
    """`tables` hold what is only for the commands that they are named for."""
    lines = ["# Flags for snn-deploy; give this file as --config.", *_lines({"version": VERSION, **shared})]
    for command, values in tables.items():
        if values:
            lines += ["", f"[{command}]", *_lines(values)]
    return "\n".join(lines) + "\n"


def _parsed(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise DeployError(f"{path} is too large for a file of flags; the limit is {MAX_BYTES >> 20} MiB")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise DeployError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DeployError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise DeployError(
            f"cannot read {path} as TOML: {error}. Write lines such as steps = 4 and data = 'test.npz'"
        ) from error


def _key(name: str) -> str:
    return name.lower().replace("_", "-")


def _normalised(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in values.items():
        if (key := _key(name).lstrip("-")) in found:
            raise DeployError(f"{path} sets {key} twice")
        found[key] = value
    return found


def _check_keys(values: Mapping[str, Any], known: set[str], where: str) -> None:
    if values.keys() <= known:  # else the targets must be asked, which is slower
        return
    known = known | {_key(name) for options in options_by_target().values() for name in options}
    for key in (key for key in values if key not in known):
        guess = "".join(f"; did you mean {near}?" for near in get_close_matches(key, known, 1))
        raise DeployError(f"{where} sets {key}, which is no flag{guess}")


def _pairs(table: Mapping[str, Any]) -> Iterator[str]:
    """TOML reads `lif.decay = 0.5` as a table within a table."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{pair}" for pair in _pairs(value))
        else:
            yield f"{name}={value!r}"


def _lines(values: Mapping[str, Any]) -> list[str]:
    return [f"{_key(name)} = {_literal(value)}" for name, value in values.items()]


def _literal(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, int | float):
        return str(value).lower()
    return json.dumps(str(getattr(value, "value", value)), ensure_ascii=False)  # JSON's strings are TOML's
