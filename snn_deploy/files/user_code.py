"""Import what `file.py:name` or `package.module:name` names, and word the errors that it raises."""

import importlib
import importlib.util
import re
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from snn_deploy.messages.errors import DeployError

_OURS = (Path(__file__).parents[1], Path(torch.__file__).parent)
_PACKAGES = tuple(Path(sysconfig.get_path(name)) for name in ("purelib", "platlib"))
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def user_error(error: BaseException) -> str:
    """The exception, with the file, line number and line of the user's code that it came from."""
    what = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, SyntaxError) and error.filename:
        return _at(error.filename, error.lineno, error.text, f"{type(error).__name__}: {error.msg}")
    frames = traceback.extract_tb(error.__traceback__)
    frame = max(reversed(frames), key=lambda each: nearness_to_user(each.filename), default=None)
    if frame is None or not nearness_to_user(frame.filename):
        return what
    return _at(frame.filename, frame.lineno, frame.line, what)


def _at(file: str, number: int | None, line: str | None, what: str) -> str:
    return f"{what}\n  at {file}, line {number}" + (f"\n    {line.strip()}" if line else "")


@cache
def nearness_to_user(file: str) -> int:
    """2 for the user's own code, 1 for an installed package, and 0 for Python, torch and this package."""
    path = Path(file)
    if file.startswith("<frozen") or any(map(path.is_relative_to, _OURS)):
        return 0
    if any(map(path.is_relative_to, _PACKAGES)):
        return 1
    return 0 if path.is_relative_to(_STANDARD_LIBRARY) else 2


@contextmanager
def running(action: str) -> Iterator[None]:
    """Run the user's code. It sees no command line, and what it prints goes to stderr."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        with redirect_stdout(sys.stderr):
            yield
    except DeployError:
        raise
    except (Exception, SystemExit) as error:
        raise DeployError(f"cannot {action}: {user_error(error)}") from error
    finally:
        sys.argv = arguments


def is_spec(text: str) -> bool:
    return re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", text) is not None


def resolve(spec: str, anew: bool = False) -> Any:
    """The object that `spec` names. With `anew`, its module runs once more, into a copy that is not kept."""
    if not is_spec(spec):
        raise DeployError(f"{spec} names no class or function; write file.py:name or package.module:name")
    place, _, name = spec.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise DeployError(f"there is no file {place}")
    _make_importable(Path.cwd())
    with running(f"import {place}"):
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        if anew and (found := module.__spec__) and found.loader:
            found.loader.exec_module(module := importlib.util.module_from_spec(found))
    try:
        return attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if _defined_in(value, module)]
        raise DeployError(f"{place} has no {name}; it defines {', '.join(own) or 'nothing'}") from None


def _defined_in(value: object, module: ModuleType) -> bool:
    return getattr(value, "__module__", None) == module.__name__


def _make_importable(folder: Path) -> None:
    # It stays on the path, because `forward` may import too.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    _make_importable(path.parent)
    if root != path.parent and path.stem.isidentifier():
        _make_importable(root)
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    # A package of its own lets the file import siblings relatively, and be called `random.py`.
    package = ModuleType(f"_user_{zlib.crc32(bytes(path.parent)):08x}")
    package.__path__ = [str(path.parent)]
    sys.modules.setdefault(package.__name__, package)
    name = f"{package.__name__}.{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
