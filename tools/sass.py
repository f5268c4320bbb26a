"""Reading a compiled kernel: its resources, and whether its wgmma instructions are safe and asynchronous."""

import hashlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import NamedTuple

import triton

_INSTRUCTION_BYTES = 16
_MOST_GROUPS = 8  # older ones are merged, so that a loop without a wait still has few states


@dataclass(frozen=True)
class Binary:
    registers: int
    spilled_bytes: int
    static_shared_bytes: int
    instructions: list[str]
    digest: str  # of the machine code and the resources, which no name or line number enters


def disassemble(cubin: bytes) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|SHARED|LOCAL):(\d+)", text)}
    resources = usage["REG"], usage["STACK"] + usage["LOCAL"], usage["SHARED"]
    words = re.findall(r"/\* (0x[0-9a-f]{16}) \*/", text)
    assert words, text
    return Binary(*resources, instructions_in(text), hashlib.sha256(repr((resources, words)).encode()).hexdigest()[:16])


def instructions_in(listing: str) -> list[str]:
    """Without the scheduling notes, such as `&req={0} ?trans5`, that some versions of cuobjdump add."""
    return [line.strip() for line in re.findall(r"/\*[0-9a-f]{4,}\*/([^;&?]*)[^;]*;", listing)]


class _InFlight(NamedTuple):
    """The registers of wgmma instructions that no wait has covered."""

    operands: frozenset[int] = frozenset()
    sums: frozenset[int] = frozenset()

    def __or__(self, other: "_InFlight") -> "_InFlight":
        return _InFlight(self.operands | other.operands, self.sums | other.sums)


def _registers(operand: str, count: int) -> frozenset[int]:
    found = re.search(r"(?<![A-Z])R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count)) if found else frozenset()


def _written(opcode: str, operands: list[str]) -> frozenset[int]:
    """The first operand that is not a predicate, if it is a plain register."""
    first = next((operand for operand in operands if not re.fullmatch(r"!?U?P(\d|T)", operand)), "")
    if not re.fullmatch(r"R\d+", first) or re.match(r"[IFD]SETP|HSETP2|R2UR|R2P", opcode):
        return frozenset()
    if re.search(r"\.128|M(T?)88\.4", opcode):
        return _registers(first, 4)
    return _registers(first, 2 if re.search(r"\.64|WIDE|M(T?)88\.2|^CS2R$", opcode) else 1)


def operand_races(instructions: list[str]) -> list[str]:
    """Instructions that, on some path, overwrite an operand or touch a sum of a wgmma that is still in flight."""
    races, seen = {}, set()
    paths: list[tuple[int, tuple[_InFlight, ...]]] = [(0, (_InFlight(),))]  # committed groups, then the open one
    while paths:
        at, groups = paths.pop()
        if at >= len(instructions) or (at, groups) in seen:
            continue
        seen.add((at, groups))
        guard, opcode, rest = re.fullmatch(r"(@\S+ +)?(\S+) *(.*)", instructions[at]).groups()
        operands = [operand.strip() for operand in rest.split(",")]
        busy = _InFlight()
        for group in groups:
            busy |= group
        if "GMMA" in opcode:
            sums = _registers(operands[0], int(re.search(r"\.64x(\d+)x", opcode)[1]) // 2)
            if sums & busy.operands:
                races[at] = instructions[at]
            groups = *groups[:-1], groups[-1] | _InFlight(_registers(operands[1], 4), sums)
            if operands[-1] == "gsb0":
                groups = (*groups, _InFlight())
                groups = groups if len(groups) <= _MOST_GROUPS else (groups[0] | groups[1], *groups[2:])
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[-1], 16) :]
        elif _written(opcode, operands) & busy.operands or any(_registers(o, 1) & busy.sums for o in operands):
            races[at] = instructions[at]
        if opcode.startswith("BRA"):
            paths.append((int(operands[-1], 16) // _INSTRUCTION_BYTES, groups))
        elif opcode.startswith("BRX"):  # a jump table: the warp roles' dispatch, with nothing in flight
            if busy.sums:
                races[at] = instructions[at]
            paths += [(target, groups) for target in _after_jumps(instructions)]
        if guard or len(operands) > 1 or not opcode.startswith(("BRA", "BRX", "EXIT")):
            paths.append((at + 1, groups))
    reached = {at for at, _ in seen}
    unreached = [
        f"not analysed: {line}" for at, line in enumerate(instructions) if "GMMA" in line and at not in reached
    ]
    return [f"{at * _INSTRUCTION_BYTES:#x}: {line}" for at, line in sorted(races.items())] + unreached


def _after_jumps(instructions: list[str]) -> list[int]:
    return [at + 1 for at, line in enumerate(instructions) if line.startswith(("BRA", "BRX", "EXIT"))]


def is_serialised(instructions: list[str]) -> bool:
    """Short of registers, ptxas waits after every wgmma instead of failing. That is right, and far slower."""
    products = [line for line in instructions if "GMMA" in line]
    return bool(products) and all(line.endswith("gsb0") for line in products)
