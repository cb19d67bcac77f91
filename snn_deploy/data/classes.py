"""Classes that the data knows by name, as folders do, and the numbers that a model may have for them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Ambiguous, Choice

Classes = str | Sequence[str] | None  # TEXT, NUMBER, or the names in the order of the model's outputs
Numbering = tuple[int, ...]  # the class of each name; -1 for one without samples that has none

TEXT, NUMBER = "text", "number"
_MOST_DIGITS = 9  # of a name that may be a class number


@dataclass(frozen=True)
class ClassNames:
    """`names` are sorted as text, as torchvision does; those that are `filled` have samples.

    Until they are numbered, a label is a place in `names`.
    """

    where: str
    names: tuple[str, ...]
    filled: tuple[str, ...]

    @property
    def are_numbers(self) -> bool:
        return all(map(_is_number, self.filled))

    def numbering(self, classes: str | Sequence[str]) -> Numbering:
        if classes == NUMBER and not self.are_numbers:
            raise DeployError(
                f"the classes of {self.where} are not all numbers; give --classes a,b,c or text"
            )
        if classes == NUMBER:
            return tuple(int(name) if name in self.filled else -1 for name in self.names)
        if classes == TEXT:
            return tuple(range(len(self.names)))
        if (found := self._places_in(classes)) is None:
            absent = next(name for name in self.filled if _plain(name) not in map(_plain, classes))
            raise DeployError(f"{self.where} has the class {absent!r}, which --classes does not name")
        return found

    def for_training(self) -> tuple[str, ...]:
        """The classes of a new network in order, as no model is there to show it."""
        if self.are_numbers and list(self.filled) != sorted(self.filled, key=int):
            choices = (
                Choice("a name is its class number", {"classes": NUMBER}),
                Choice("10 comes before 2, as in torchvision", {"classes": TEXT}),
            )
            raise Ambiguous(f"the classes of {self.where} sort in two ways", choices)
        return self.names

    def numberings(self, count: int) -> dict[Numbering, Choice]:
        """Each usual way in which a model of `count` classes may have numbered them."""
        found: dict[Numbering, Choice] = {}
        for words, classes, keyword in self._usual_lists(count):
            if len(classes) == count and (numbering := self._places_in(classes)):
                found.setdefault(numbering, Choice(words, {"classes": keyword or ",".join(classes)}))
        return found

    def _usual_lists(self, count: int) -> Iterator[tuple[str, Sequence[str], str | None]]:
        """Every class in order, with the word that stands for that list, if there is one."""
        if self.are_numbers:
            yield "a name is its class number", [str(n) for n in range(count)], NUMBER
            yield "the names count the classes from 1", [str(n + 1) for n in range(count)], None
        yield "the names, sorted as text as torchvision does", self.names, TEXT
        yield "the names that have samples, sorted as text", self.filled, None
        is_padded = any(name != _plain(name) for name in self.filled)
        if self.are_numbers and not is_padded:
            for first in (0, 1):
                names = sorted(str(n + first) for n in range(count))
                yield f"all {count} numbers from {first}, sorted as text as torchvision does", names, None

    def _places_in(self, classes: Sequence[str]) -> Numbering | None:
        places = {_plain(name): place for place, name in enumerate(classes)}
        if not places.keys() >= set(map(_plain, self.filled)):
            return None
        filled = set(self.filled)
        return tuple(places[_plain(name)] if name in filled else -1 for name in self.names)


def parsed_classes(given: object) -> str | tuple[str, ...] | None:
    if given is None or (isinstance(given, str) and given in (TEXT, NUMBER)):
        return given
    parts = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else ()
    names = tuple(str(part).strip() for part in parts)
    if len(names) < 2 or not all(names) or len(set(map(_plain, names))) < len(names):
        raise DeployError(
            "--classes is text, number, or every class once, in the order of the model's outputs"
        )
    return names


def _is_number(name: str) -> bool:
    return name.isdecimal() and len(name) <= _MOST_DIGITS


def _plain(name: str) -> str:
    """07 is 7."""
    return str(int(name)) if _is_number(name) else name
