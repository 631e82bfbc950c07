"""The instructions that one thread of a kernel executes, counted from its machine code (SASS).

A partial interpreter follows the integer arithmetic that decides branches, and so finds the trip
counts of loops. Any other value, such as one loaded from memory, is unknown (None). A branch on an
unknown predicate is not taken, unless it skips the call of a slow path.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

_MASK = (1 << 32) - 1
_MAX_INSTRUCTION_COUNT = 2_000_000
_SLOW_PATH_LENGTH = 6  # the call follows the branch within this many instructions
_PREDICATE = re.compile(r"!?U?P[T\d]")
_COMPARISONS = {x.upper(): getattr(operator, x) for x in ("lt", "le", "gt", "ge", "eq", "ne")}
_CONSTANTS = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}

type Dimensions = tuple[int, int, int]


@dataclass
class ThreadCounts:
    instructions: int = 0
    special_functions: int = 0  # exp, log, reciprocal: the MUFU instruction
    half_flops: float = 0  # this thread's fraction of the tensor cores' work
    tf32_flops: float = 0
    has_unknown_trip_count: bool = False


@dataclass(frozen=True)
class _Instruction:
    guard: str
    opcode: str
    modifiers: list[str]
    operands: list[str]


def _parse(listing: str) -> tuple[list[_Instruction], dict[str, int]]:
    """Return the instructions, and the index of each label."""
    instructions, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif match := re.match(r"\s+/\*[0-9a-f]{4,}\*/\s+(?:@(\S+) )?([\w.]+)(.*?);", line):
            opcode, *modifiers = match[2].split(".")
            operands = [x.strip().removesuffix(".reuse") for x in match[3].split(",")]
            # The uniform datapath has the same operations, under a prefix.
            opcode = opcode.removeprefix("U")
            instructions.append(_Instruction(match[1] or "PT", opcode, modifiers, operands))
    return instructions, labels


def _to_signed(value: int) -> int:
    return value - ((value >> 31) << 32)


def _apply_truth_table(table: int, *inputs: int) -> int:
    """Apply LOP3's table bitwise. Bit `4a + 2b + c` of `table` is the result for bits a, b, c."""
    minterms = (
        reduce(operator.and_, (x if row >> (2 - i) & 1 else ~x for i, x in enumerate(inputs)))
        for row in range(8)
        if table >> row & 1
    )
    return reduce(operator.or_, minterms, 0)


def _add(modifiers: list[str], *values: int) -> list[int]:
    return [sum(values), sum(values) >> 32 & 1]


def _multiply_add(modifiers: list[str], a: int, b: int, *addends: int) -> list[int]:
    return [] if "HI" in modifiers else [a * b + sum(addends)]


def _shift_add(modifiers: list[str], a: int, b: int, shift: int, *_: int) -> list[int]:
    return [] if "HI" in modifiers else _add(modifiers, a << shift & _MASK, b)


def _shift(modifiers: list[str], low: int, shift: int, high: int) -> list[int]:
    is_signed = "S32" in modifiers or "S64" in modifiers
    value, shift = (_to_signed(high) if is_signed else high) << 32 | low, min(shift, 64)
    value = value << shift if "L" in modifiers else value >> shift
    return [value >> 32 if "HI" in modifiers else value]


def _compare(modifiers: list[str], a: int, b: int, other: int, *low_result: int) -> list[int]:
    if "U32" not in modifiers:
        a, b = _to_signed(a), _to_signed(b)
    result = low_result[0] if low_result and a == b else _COMPARISONS[modifiers[0]](a, b)
    return [result | other if "OR" in modifiers else result & other]


def _apply_logic(modifiers: list[str], a: int, b: int, c: int, table: int, _: int) -> list[int]:
    return [_apply_truth_table(table, a, b, c)]


# Each maps the modifiers and the source values to the results, in the order of the destinations.
_OPERATIONS: dict[str, Callable[..., list[int]]] = {
    **dict.fromkeys(["MOV", "S2R", "S2UR", "CS2R", "R2UR", "LDC"], lambda _, x, *__: [x]),
    "IADD3": _add,
    "VIADD": _add,
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _shift,
    "ISETP": _compare,
    "LOP3": _apply_logic,
    "PLOP3": _apply_logic,
    "SEL": lambda _, a, b, predicate: [a if predicate else b],
}


class _Registers:
    def __init__(self, thread_index: int, grid: Dimensions, block: Dimensions):
        self.values = _CONSTANTS | {f"SR_{x}.{axis}": 0 for x in ("TID", "CTAID") for axis in "XYZ"}
        self.values |= {"SR_TID.X": thread_index, "SR_LANEID": 0}
        self.values |= {
            f"c[0x0][{hex(4 * i) if i else 'RZ'}]": x for i, x in enumerate(block + grid)
        }

    def read(self, operand: str) -> int | None:
        name = operand.lstrip("!-~")
        value = int(name, 16) if name.startswith("0x") else self.values.get(name)
        if value is None or name == operand:
            return value
        return {"!": 1 - value, "-": -value, "~": ~value}[operand[0]] & _MASK

    def write(self, name: str, value: int | None) -> None:
        if name not in _CONSTANTS:
            self.values[name] = value and value & (1 if _PREDICATE.match(name) else _MASK)

    def execute(self, instruction: _Instruction, is_certain: bool) -> None:
        """Update the destinations. Unless `is_certain` that the guard holds, they are unknown."""
        opcode, modifiers = instruction.opcode, instruction.modifiers
        first, *sources = instruction.operands
        if not re.fullmatch(r"U?[RP]\w+", first):
            return
        # Further results are predicates after a register, or one more operand after a predicate.
        destinations = [first]
        if _PREDICATE.match(first) and opcode != "SYNCS" and sources:
            destinations.append(sources.pop(0))
        while len(destinations) < 3 and opcode in ("IADD3", "LEA") and _PREDICATE.match(sources[0]):
            destinations.append(sources.pop(0))

        values, results = list(map(self.read, sources)), []
        if opcode == "SYNCS":  # a wait for a barrier, which succeeds at once
            results = [1]
        elif opcode == "HFMA2" and sources == ["-RZ", "RZ", "0", "0"]:  # an idiom for zero
            results = [0]
        elif opcode == "SHFL":  # a broadcast of the warp's index is the only use in control flow
            results = [1, values[0]] if "IDX" in modifiers else []
        elif opcode in _OPERATIONS and None not in values:
            results = _OPERATIONS[opcode](modifiers, *values)
        if opcode == "LOP3" and len(destinations) == 2 and results:
            results.insert(0, int(results[0] & _MASK != 0))

        for index, name in enumerate(destinations):
            self.write(name, results[index] if is_certain and index < len(results) else None)
        if register := re.fullmatch(r"(U?R)(\d+)", first):
            width = 4 if "128" in modifiers else 2 if {"64", "WIDE"} & {*modifiers} else 1
            is_zero_pair = opcode == "CS2R" and "32" not in modifiers
            for offset in range(1, 2 if is_zero_pair else width):
                value = self.values[first] if is_zero_pair else None
                self.write(f"{register[1]}{int(register[2]) + offset}", value)


def _count_tensor_core_flops(instruction: _Instruction, counts: ThreadCounts) -> None:
    """HGMMA.MxNxK is issued by a warpgroup of 128 threads, and HMMA.168K by a warp."""
    shape = instruction.modifiers[0]
    if instruction.opcode == "HGMMA":
        flops = 2 * reduce(operator.mul, map(int, shape.split("x"))) / 128
    else:
        flops = 2 * 16 * 8 * int(shape.removeprefix("168")) / 32
    if "TF32" in instruction.modifiers:
        counts.tf32_flops += flops
    else:
        counts.half_flops += flops


def count_thread_instructions(
    listing: str, thread_index: int, grid: Dimensions, block: Dimensions
) -> ThreadCounts:
    """Follow thread `thread_index` of the first block through the `nvdisasm` `listing`.

    Raises:
        ValueError: If the thread does not exit within two million instructions.
    """
    instructions, labels = _parse(listing)
    registers, counts, index = _Registers(thread_index, grid, block), ThreadCounts(), 0
    while counts.instructions < _MAX_INSTRUCTION_COUNT:
        instruction, index = instructions[index], index + 1
        counts.instructions += 1
        guard = registers.read(instruction.guard)
        if guard == 0:
            continue
        if instruction.opcode == "EXIT" and guard:
            return counts
        if instruction.opcode == "BRA":
            *conditions, label = instruction.operands
            target = labels[label.strip("`()")]
            is_divergence_test = "DIV" in instruction.modifiers
            values = [guard, *([0] if is_divergence_test else map(registers.read, conditions))]
            if None in values and 0 not in values:
                counts.has_unknown_trip_count |= target < index
                skipped = instructions[index:target][:_SLOW_PATH_LENGTH]
                values = [any(x.opcode == "CALL" for x in skipped)]
            index = target if all(values) else index
        elif instruction.opcode in ("HGMMA", "HMMA"):
            _count_tensor_core_flops(instruction, counts)
        else:
            counts.special_functions += instruction.opcode == "MUFU"
            registers.execute(instruction, is_certain=guard is not None)
    raise ValueError(f"A thread did not exit within {_MAX_INSTRUCTION_COUNT:,} instructions.")
