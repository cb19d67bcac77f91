"""Writes LLVM's IR with Python's operators. A kernel is a function that is run once, on these values.

Integers are signed. Nothing is checked or reordered: each operation rounds as it is written.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir as llvm

LANES = 16  # LLVM splits a vector into as many registers as the CPU needs
CACHE_LINE = 64
BYTE, INT32, INDEX = llvm.IntType(8), llvm.IntType(32), llvm.IntType(64)
FLOAT, DOUBLE = llvm.FloatType(), llvm.DoubleType()


def type_of(dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return {4: FLOAT, 8: DOUBLE}[dtype.itemsize]
    return llvm.IntType(8 * dtype.itemsize)


def _vector(element: Any, width: int) -> Any:
    return element if width == 1 else llvm.VectorType(element, width)


def _call(builder: Any, name: str, gives: Any, *given: Any) -> "Value":
    module, signature = builder.module, llvm.FunctionType(gives, [each.type for each in given])
    function = module.globals.get(name) or llvm.Function(module, signature, name)
    return Value(builder, builder.call(function, given))


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", "Value | float"], "Value"]:
    def apply(a: "Value", b: "Value | float") -> "Value":
        emit = getattr(a.builder, on_floats if a.is_float else on_integers)
        return Value(a.builder, emit(a.raw, a.like(b).raw))

    return apply


def _comparison(sign: str) -> Callable[["Value", "Value | float"], "Value"]:
    def apply(a: "Value", b: "Value | float") -> "Value":
        on_floats = a.builder.fcmp_unordered if sign == "!=" else a.builder.fcmp_ordered
        emit = on_floats if a.is_float else a.builder.icmp_signed
        return Value(a.builder, emit(sign, a.raw, a.like(b).raw))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number, a truth value, or a vector of either."""

    builder: Any
    raw: Any

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __floordiv__, __mod__ = _operator("", "fdiv"), _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    @property
    def width(self) -> int:
        return self.raw.type.count if isinstance(self.raw.type, llvm.VectorType) else 1

    @property
    def element(self) -> Any:
        return self.raw.type.element if self.width > 1 else self.raw.type

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, llvm.IntType)

    def like(self, other: "Value | float") -> "Value":
        """A Python number as a value of this type."""
        if isinstance(other, Value):
            return other
        return Value(self.builder, self.element(other)).spread(self.width)

    def spread(self, width: int) -> "Value":
        if width == 1:
            return self
        first = self.builder.insert_element(_vector(self.element, width)(None), self.raw, INT32(0))
        return Value(self.builder, self.builder.shuffle_vector(first, first, _vector(INT32, width)(None)))

    def to(self, element: Any, signed: bool = True) -> "Value":
        if element == self.element:
            return self
        whole = isinstance(element, llvm.IntType)
        if self.is_float and whole:
            cast = "fptosi"
        elif self.is_float:
            cast = "fpext" if element == DOUBLE else "fptrunc"
        elif not whole:
            cast = "sitofp" if signed and self.element.width > 1 else "uitofp"
        elif element.width > self.element.width:
            cast = "sext" if signed and self.element.width > 1 else "zext"
        else:
            cast = "trunc"
        return Value(self.builder, getattr(self.builder, cast)(self.raw, _vector(element, self.width)))

    def bits_as(self, element: Any, width: int) -> "Value":
        return Value(self.builder, self.builder.bitcast(self.raw, _vector(element, width)))

    def picks(self, chosen: "Value", otherwise: "Value | float") -> "Value":
        return Value(self.builder, self.builder.select(self.raw, chosen.raw, chosen.like(otherwise).raw))

    def at_most(self, limit: "Value | float") -> "Value":
        return (self > limit).picks(self.like(limit), self)

    def at_least(self, limit: "Value | float") -> "Value":
        return (self < limit).picks(self.like(limit), self)

    def intrinsic(self, name: str, *others: "Value", gives: Any = None) -> "Value":
        suffix = self.element.intrinsic_name
        suffix = f"v{self.width}{suffix}" if self.width > 1 else suffix
        return self.call(f"llvm.{name}.{suffix}", *others, gives=gives)

    def call(self, function: str, *others: "Value", gives: Any = None) -> "Value":
        """A function by its full name, with this as its first argument. By default it gives this type."""
        given = (each.raw for each in (self, *others))
        return _call(self.builder, function, gives or self.raw.type, *given)

    def _call(self, name: str, gives: Any, *given: "Value") -> "Value":
        return given[0].call(name, *given[1:], gives=gives)

    def from_libm(self, name: str) -> "Value":
        """A function of the C library, on one lane after another."""
        if self.width == 1:
            return self.call(name)
        result = self.raw
        for lane in map(INT32, range(self.width)):
            one = Value(self.builder, self.builder.extract_element(self.raw, lane))
            result = self.builder.insert_element(result, one.from_libm(name).raw, lane)
        return Value(self.builder, result)

    def times_plus(self, factor: "Value", term: "Value") -> "Value":
        """Rounds once if the CPU can."""
        return self.intrinsic("fmuladd", factor, term) if self.is_float else self * factor + term

    def total(self) -> "Value":
        """The sum of its whole numbers."""
        return (self.intrinsic("vector.reduce.add", gives=self.element) if self.width > 1 else self).to(INDEX)

    def as_mask(self) -> "Value":
        """Truth values as the low bits of an integer."""
        return self.bits_as(llvm.IntType(self.width), 1).to(INDEX, signed=False)

    def lowest_bit(self) -> "Value":
        return self.intrinsic("cttz", Value(self.builder, llvm.IntType(1)(1)))


@dataclass(frozen=True)
class Array:
    """Contiguous memory, addressed by element. Assigning a vector stores all of its lanes."""

    builder: Any
    pointer: Any
    element: Any
    signed: bool = True

    def __add__(self, offset: Value | int) -> "Array":
        index = offset.raw if isinstance(offset, Value) else INDEX(offset)
        return Array(self.builder, self.builder.gep(self.pointer, [index]), self.element, self.signed)

    def __getitem__(self, offset: Value | int) -> Value:
        return self.load(offset, 1)

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        self.builder.store(value.raw, self._address(offset, value.width), align=1)

    def load(self, offset: Value | int, width: int) -> Value:
        return Value(self.builder, self.builder.load(self._address(offset, width), align=1))

    def stream(self, value: Value) -> None:
        """Store whole cache lines without reading them first, and without keeping them in the cache."""
        store = self.builder.store(value.raw, self._address(0, value.width), align=CACHE_LINE)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([INT32(1)]))

    def in_a_register(self) -> "Array":
        """Has the address computed once. On x86, a load that adds an index to it takes an extra slot."""
        kind = self.pointer.type
        same = self.builder.asm(llvm.FunctionType(kind, [kind]), "", "=r,0", [self.pointer], False)
        return Array(self.builder, same, self.element, self.signed)

    def prefetch(self, offset: Value | int) -> None:
        """Ask for that cache line in the second-level cache. It may lie outside the array."""
        address = self.builder.bitcast((self + offset).pointer, BYTE.as_pointer())
        options = INT32(0), INT32(2), INT32(1)  # to read, to keep for a while, as data
        _call(self.builder, "llvm.prefetch.p0", llvm.VoidType(), address, *options)

    def _address(self, offset: Value | int, width: int) -> Any:
        return self.builder.bitcast((self + offset).pointer, _vector(self.element, width).as_pointer())


class Variable:
    def __init__(self, start: Value) -> None:
        self._builder = start.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(start.raw.type)
        self.value = start

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


class Code:
    """Control flow and local memory."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def number(self, value: float, element: Any = INDEX) -> Value:
        return Value(self._builder, element(value))

    def scratch(self, element: Any, length: int) -> Array:
        with self._builder.goto_entry_block():
            pointer = self._builder.alloca(element, length)
            pointer.align = CACHE_LINE
        return Array(self._builder, pointer, element)

    def when(self, condition: Value) -> Any:
        return self._builder.if_then(condition.raw)

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self._builder.append_basic_block() for _ in range(3))
        self._builder.branch(test)
        self._builder.position_at_end(test)
        self._builder.cbranch(condition().raw, body, end)
        self._builder.position_at_end(body)
        yield
        self._builder.branch(test)
        self._builder.position_at_end(end)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        index = Variable(self.number(0).like(start))
        with self.as_long_as(lambda: index.value < stop):
            yield index.value
            index.value += step

    def in_lanes(self, length: Value, lanes: int = LANES) -> Iterator[tuple[Value, int]]:
        """The offset and the width for the body of two loops: one over whole vectors, one over the rest."""
        whole = length - length % lanes
        with self.loop(0, whole, lanes) as offset:
            yield offset, lanes
        with self.loop(whole, length) as offset:
            yield offset, 1
