"""As much of XLA's optimized program, in its text form, as it takes to find copies."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxreplay.base.types import Shape

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][a-z\d-]*)\((.*?)\)(?:, (.*))?$", re.MULTILINE)
_ARRAY = re.compile(r"\b([a-z]+\d*)\w*\[([\d,]*)\]")
_VIEWS = {"bitcast", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
_IN_PLACE = {"conditional", "dynamic-update-slice", "scatter", "while"}


class Array(NamedTuple):
    kind: str  # the element type, as in "f32"
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Instruction(NamedTuple):
    opcode: str
    results: list[Array]
    operands: list[str]
    callee: str | None  # the computation that a fusion or a call runs


class Made(NamedTuple):
    """An array that an instruction writes whole, and those that it reads."""

    array: Array
    sources: list[Array]
    moves: bool  # whether it is only a source's elements in another order, or in the same


class Program:
    def __init__(self, text: str) -> None:
        self._computations = {name: _instructions(body) for name, body in _COMPUTATION.findall(text)}
        entry = self._computations[re.findall(r"^ENTRY %?([\w.-]+)", text, re.MULTILINE)[0]]
        self._parameters = sum(each.opcode == "parameter" for each in entry.values())
        self._reused = set(map(int, re.findall(r"\{[\d, ]*\}: \((\d+), \{", text.partition("\n")[0])))

    def reuses(self, from_end: int) -> bool:
        """Whether a result takes the memory of a parameter, -1 being the last. JAX puts its own ones first."""
        return self._parameters + from_end in self._reused

    def copies(self) -> Iterator[Made]:
        """Plain copies, also inside fusions."""
        for body in self._computations.values():
            for each in body.values():
                if each.opcode in ("copy", "copy-start"):
                    yield Made(each.results[0], _under_views(body, each.operands[0]), True)

    def made(self) -> Iterator[Made]:
        """All that is written whole. An array inside a fusion is never in memory, and a scatter writes in place."""
        fused = {
            each.callee for body in self._computations.values() for each in body.values() if each.opcode == "fusion"
        }
        for body in (body for name, body in self._computations.items() if name not in fused):
            for each in body.values():
                if each.opcode in _VIEWS or each.opcode.endswith("-done"):
                    continue
                sources = [array for name in each.operands for array in _under_views(body, name)]
                for array, opcode in zip(each.results, self._producers(each), strict=False):
                    if opcode not in _IN_PLACE | _VIEWS:
                        yield Made(array, sources, opcode in ("copy", "reshape", "reverse", "transpose"))

    def _producers(self, instruction: Instruction) -> list[str]:
        """For each result, the opcode that really computes it."""
        if instruction.callee is None:
            return [instruction.opcode] * len(instruction.results)
        body = self._computations[instruction.callee]
        root = next(reversed(body.values()))
        producers = []
        for each in [body[name] for name in root.operands] if root.opcode == "tuple" else [root]:
            while each.opcode in ("bitcast", "get-tuple-element"):
                each = body[each.operands[0]]
            producers += self._producers(each)[:1]
        return producers


def _instructions(body: str) -> dict[str, Instruction]:
    found = {}
    for name, types, opcode, operands, attributes in _INSTRUCTION.findall(body):
        results = [Array(kind, tuple(map(int, re.findall(r"\d+", dims)))) for kind, dims in _ARRAY.findall(types)]
        callee = re.search(r"(?:calls|to_apply)=%?([\w.-]+)", attributes) if opcode in ("fusion", "call") else None
        found[name] = Instruction(opcode, results, re.findall(r"%([\w.-]+)", operands), callee and callee[1])
    return found


def _under_views(body: dict[str, Instruction], name: str) -> list[Array]:
    """An operand's array, in each shape that it has had through bitcasts and transposes."""
    each = body[name]
    return each.results + (_under_views(body, each.operands[0]) if each.opcode in ("bitcast", "transpose") else [])
