"""Compiling small loops for this CPU with llvmlite.

A sum that is rounded after every term is no array operation: numpy and ONNX Runtime would pass over memory
several times for each multiply-add.
"""

import ctypes
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import signature
from threading import Lock
from typing import Any

import numpy as np
from llvmlite import binding, ir

from npubench.errors import UnavailableError
from npubench.models.graph import Array

LANES = 8
INDEX, FLOAT = ir.IntType(64), ir.FloatType()
VECTOR = ir.VectorType(FLOAT, LANES)
#: A value in LLVM's IR.
IrValue = Any
NativeFunction = Callable[..., None]

_LLVM = Lock()


def check_cpu() -> None:
    """Refuse a CPU that cannot convert to fp16, for which LLVM would call a library that is not there."""
    if platform.machine() == "x86_64" and not binding.get_host_cpu_features().get("f16c"):
        raise UnavailableError(
            "Simulating Arm's fp16 needs a CPU with F16C. In a VM, pass the host's CPU on."
        )


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """The body of a loop nest. Addresses and counts are integers, and offsets count elements."""

    def loop(
        self, span: tuple[IrValue, IrValue, int], body: Callable[..., Any], carried: Sequence[IrValue] = ()
    ) -> list[IrValue]:
        """`for i in range(*span): carried = body(i, *carried)`, which gives the last `carried`."""
        start, stop, step = map(index, span)
        before = self.block
        head, inside, after = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        counter, *values = variables = [self.phi(value.type) for value in (start, *carried)]
        self.cbranch(self.icmp_signed("<", counter, stop), inside, after)
        self.position_at_end(inside)
        results = body(counter, *values) or ()
        updated = (self.add(counter, step), *results)
        for variable, first, later in zip(variables, (start, *carried), updated, strict=True):
            variable.add_incoming(first, before)
            variable.add_incoming(later, self.block)
        self.branch(head)
        self.position_at_end(after)
        return values

    def offset(self, address: IrValue, count: IrValue, stride: IrValue = 1) -> IrValue:
        """The address that is `count * stride` floats further on."""
        return self.add(address, self.mul(self.mul(index(count), index(stride)), index(4)))

    def read(self, address: IrValue, kind: Any = VECTOR) -> IrValue:
        return self.load(self.inttoptr(address, kind.as_pointer()), align=4)

    def write(self, address: IrValue, value: IrValue) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=4)

    def entry(self, table: IrValue, position: IrValue) -> IrValue:
        """An element of an int64 array."""
        return self.read(self.offset(table, position, 2), INDEX)

    def at_most(self, value: IrValue, limit: IrValue) -> IrValue:
        return self.select(self.icmp_signed("<", value, limit), value, limit)

    def broadcast(self, scalar: IrValue) -> IrValue:
        one = self.insert_element(ir.Constant(VECTOR, None), scalar, index(0))
        return self.shuffle_vector(one, one, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))

    def rounded(self, value: IrValue) -> IrValue:
        """To the nearest fp16, and back."""
        half = ir.VectorType(ir.HalfType(), LANES) if value.type == VECTOR else ir.HalfType()
        return self.fpext(self.fptrunc(value, half), value.type)

    def multiply_add(self, a: IrValue, b: IrValue, c: IrValue) -> IrValue:
        """Arm's fmla. float32 holds the product of two fp16 values exactly, so fusing it changes nothing."""
        return self.rounded(self.fadd(self.fmul(a, b, flags=["contract"]), c, flags=["contract"]))


@dataclass(frozen=True)
class Half:
    """A vector of fp16 values in a formula that is being compiled. Each operation rounds."""

    builder: Builder
    value: IrValue

    def __add__(self, other: "Half") -> "Half":
        return self._rounded(self.builder.fadd(self.value, other.value))

    def __sub__(self, other: "Half") -> "Half":
        return self._rounded(self.builder.fsub(self.value, other.value))

    def __mul__(self, factor: float) -> "Half":
        return self._rounded(self.builder.fmul(self.value, _constant(factor)))

    def fma(self, other: "Half", factor: float) -> "Half":
        """`self + other * factor`, rounded once."""
        return Half(self.builder, self.builder.multiply_add(other.value, _constant(factor), self.value))

    def _rounded(self, value: IrValue) -> "Half":
        return Half(self.builder, self.builder.rounded(value))


def index(value: IrValue) -> IrValue:
    """An integer as a value of the IR."""
    return ir.Constant(INDEX, value) if isinstance(value, int) else value


def _constant(value: float) -> IrValue:
    return ir.Constant(VECTOR, [float(np.float16(value))] * LANES)


def addresses(*arguments: Array | int) -> list[int]:
    """Each array's address in its place, which holds only while the array lives."""
    return [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]


def compiled(emit: Callable[..., None]) -> NativeFunction:
    """The function whose body `emit(builder, *arguments)` writes.

    It takes integers, and arrays for their addresses. It checks no bounds, and releases the GIL.
    """
    count = len(signature(emit).parameters) - 1
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX] * count), "kernel")
    builder = Builder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    with _LLVM:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(
            binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(engine.get_function_address("kernel"))

    # The code lives as long as its engine.
    def call(*arguments: Array | int, _engine: object = engine) -> None:
        native(*addresses(*arguments))

    return call
