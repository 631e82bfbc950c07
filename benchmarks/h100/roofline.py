"""The modeled cost of a program on an H100, from its optimized HLO and its machine code.

A kernel takes a launch plus the longest of three times: to move its operands and results, with no
credit for the cache; to compute its matrix products; and to issue its instructions. The model
omits latency, occupancy, the host's synchronizations, and the instructions of library calls and of
XLA's matrix products, whose code the autotuner would choose on a card.
"""

import math
import re
from collections.abc import Callable
from dataclasses import astuple, dataclass

from benchmarks.h100.machine_code import Kernel, count_kernel_instructions

BYTES_PER_SECOND = 3e12
LAUNCH_SECONDS = 2e-6
FLOPS = {"half": 790e12, "tf32": 395e12, "float32": 55e12}
# 132 multiprocessors at 1.98 GHz, each with 128 lanes, and 16 for special functions.
INSTRUCTIONS_PER_SECOND = 132 * 128 * 1.98e9
SPECIAL_FUNCTIONS_PER_SECOND = 132 * 16 * 1.98e9

_KERNEL_FREE_OPCODES = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "fusion-done",
}
_SLICING_OPCODES = {"slice", "dynamic-slice"}


@dataclass(frozen=True)
class Cost:
    kernel_count: int = 0
    seconds: float = 0.0
    memory_seconds: float = 0.0  # as if only bytes took time
    instruction_seconds: float = 0.0  # as if only instructions did
    sync_count: int = 0  # loops and conditionals whose test the host reads
    unknown_loop_count: int = 0  # kernels with a loop whose trip count depends on the data
    scratch_bytes: int = 0

    def __add__(self, other):
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor):
        return Cost(*(factor * x for x in astuple(self)))


@dataclass(frozen=True)
class Instruction:
    opcode: str
    arrays: list[tuple[str, list[int]]]  # each result's element type and shape
    operands: list[str]
    attributes: str  # the text from its operands on

    @property
    def byte_count(self):
        return sum(map(_count_bytes, self.arrays))

    def find_callees(self, *keys):
        lists = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{.*?\}}|%[\w.-]+)", self.attributes)
        return [name for names in lists for name in re.findall(r"%([\w.-]+)", names)]


def _count_bytes(array):
    element, shape = array
    return math.prod(shape) * (1 if element == "pred" else int(re.sub(r"\D", "", element)) // 8)


def _parse_integers(text):
    return list(map(int, re.findall(r"\d+", text)))


def _parse_hlo(text):
    """Return each computation's instructions by name, and the name of the entry computation."""
    computations, entry, current = {}, None, {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%([\w.-]+) .*\{$", line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif match := re.match(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][a-z-]*)\((.*)", line):
            name, result, opcode, attributes = match.groups()
            arrays = re.findall(r"\b(pred|b?f\d+|[su]\d+)\[([\d,]*)\]", result)
            operands = re.findall(r"%([\w.-]+)", attributes.partition(")")[0])
            arrays = [(element, _parse_integers(shape)) for element, shape in arrays]
            current[name] = Instruction(opcode, arrays, operands, attributes)
    return computations, entry


def _estimate_matmul_seconds(instruction, scope):
    axes = re.search(r'lhs_contracting_dim\w*(?:=\{|":\[)([^\]}]*)', instruction.attributes)
    if not axes:
        return 0.0
    element, shape = scope[instruction.operands[0]].arrays[0]
    depth = math.prod(shape[axis] for axis in _parse_integers(axes[1]))
    algorithm = re.search(r"dot_(b?f16|tf32)_\w+?_f32(?:_x(\d))?\b", instruction.attributes.lower())
    if algorithm:
        unit, pass_count = "tf32" if algorithm[1] == "tf32" else "half", int(algorithm[2] or 1)
    else:
        is_exact = re.search("highest|dot_f32_f32_f32", instruction.attributes.lower())
        unit = "half" if element in ("bf16", "f16") else "float32" if is_exact else "tf32"
        pass_count = 1
    return 2 * pass_count * depth * math.prod(instruction.arrays[0][1]) / FLOPS[unit]


def _find_users(name, body):
    """Return the instructions that read `name`, directly or through bitcasts."""
    direct = {key: user for key, user in body.items() if name in user.operands}
    return [
        final
        for key, user in direct.items()
        for final in (user.opcode == "bitcast" and _find_users(key, body)) or [user]
    ]


def _count_fusion_bytes(body, written_bytes):
    """A parameter that is only sliced is read in part. One updated in place is written in part."""
    read_bytes = 0
    for name, parameter in body.items():
        users = _find_users(name, body)
        if parameter.opcode != "parameter":
            continue
        if all(user.opcode in _SLICING_OPCODES for user in users):
            read_bytes += sum(user.byte_count for user in users)
        elif users[0].opcode == "dynamic-update-slice" and users[0].operands[0] == name:
            written_bytes += body[users[0].operands[1]].byte_count - parameter.byte_count
        else:
            read_bytes += parameter.byte_count
    return read_bytes + written_bytes


def _estimate_kernel(instruction, scope, computations, kernel):
    if instruction.opcode in ("fusion", "fusion-start"):
        body = computations[instruction.find_callees("calls")[0]]
        byte_count = _count_fusion_bytes(body, [*body.values()][-1].byte_count)
        product_seconds = sum(_estimate_matmul_seconds(part, body) for part in body.values())
    else:
        product_seconds = _estimate_matmul_seconds(instruction, scope)
        # A library's product also returns its workspace.
        written_bytes = (
            _count_bytes(instruction.arrays[0]) if product_seconds else instruction.byte_count
        )
        byte_count = written_bytes + sum(scope[name].byte_count for name in instruction.operands)
    instruction_seconds, has_unknown_loop = 0.0, False
    if kernel and not product_seconds:
        counts = count_kernel_instructions(kernel)
        product_seconds = counts.half_flops / FLOPS["half"] + counts.tf32_flops / FLOPS["tf32"]
        instruction_seconds = max(
            counts.instructions / INSTRUCTIONS_PER_SECOND,
            counts.special_functions / SPECIAL_FUNCTIONS_PER_SECOND,
        )
        has_unknown_loop = counts.has_unknown_trip_count
    memory_seconds = byte_count / BYTES_PER_SECOND
    seconds = LAUNCH_SECONDS + max(memory_seconds, product_seconds, instruction_seconds)
    return Cost(
        1, seconds, memory_seconds, instruction_seconds, unknown_loop_count=int(has_unknown_loop)
    )


def _estimate_computation(computation_name, computations, find_kernel):
    total, scope = Cost(), computations[computation_name]
    for name, instruction in scope.items():
        if instruction.opcode in ("while", "call", "conditional"):
            key = {"while": "body", "call": "to_apply"}.get(
                instruction.opcode, r"\w+_computations?"
            )
            bodies = (
                _estimate_computation(body, computations, find_kernel)
                for body in instruction.find_callees(key)
            )
            slowest = max(bodies, key=lambda cost: cost.seconds)
            trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
            is_static = trip_count or instruction.opcode == "call"
            total += slowest * (int(trip_count[1]) if trip_count else 1)
            total += Cost(sync_count=int(not is_static))
        elif instruction.opcode not in _KERNEL_FREE_OPCODES:
            kernel = find_kernel(name, instruction.attributes)
            total += _estimate_kernel(instruction, scope, computations, kernel)
    return total


def estimate_cost(hlo: str, find_kernel: Callable[[str, str], Kernel | None]) -> Cost:
    """Sum the kernels. A loop of unknown length counts once, and a conditional its slowest branch.

    `find_kernel` maps an instruction's name and attributes to its code, or None for a library call.
    """
    computations, entry = _parse_hlo(hlo)
    return _estimate_computation(entry, computations, find_kernel)
