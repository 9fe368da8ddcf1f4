"""The interpreter of programs: lists of kernels that the threads run in order, without returning to Python.

Steps that run alongside each other are a phase. A thread enters a phase, takes tasks until none is left, and waits for
the others that are inside. It never waits for a thread that has not entered, so any thread may join at any time.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from potluck.backends.cpu import steps
from potluck.backends.cpu.codegen.intrinsics import fields, next_task, stack_floats, subroutine, words
from potluck.backends.cpu.codegen.vectors import I64, Vectors
from potluck.backends.cpu.steps import PIECE_BYTES, STEP_BYTES, STEP_WORDS
from potluck.backends.cpu.target import LANES, has_feature

_CLOSED = 1 << 32  # a phase's state counts the threads inside, and gains this when its work is done
_FREE, _CLAIMED, _READY, _DONE = range(4)  # a piece's states
_SPINS = 1024  # after which a waiting thread offers its core to others
_VARIABLE_FLOATS = 2 * (steps.PIECE_ADDRESSES + steps.MOST_ADDRESSES)


@intrinsic
def _fetch_add(typing_context: Any, address: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], I64.as_pointer()), arguments[1], "acq_rel")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _exchange(typing_context: Any, address: Any, old: Any, new: Any) -> Any:
    """Replace a word if it is `old`, and return whether it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.inttoptr(arguments[0], I64.as_pointer())
        return builder.extract_value(builder.cmpxchg(word, arguments[1], arguments[2], "acq_rel", "acquire"), 1)

    return types.boolean(types.int64, types.int64, types.int64), generate


@intrinsic
def _read(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def _pause(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if has_feature("x86"):
            Vectors(builder, LANES).call("llvm.x86.sse2.pause", ir.VoidType())
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def _call(typing_context: Any, function: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.call(builder.inttoptr(arguments[0], ir.FunctionType(ir.VoidType(), [I64]).as_pointer()), [arguments[1]])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


@subroutine
def _wait(address: int, least: int, give_way: int) -> None:
    spins = 0
    while _read(address) < least:
        _pause()
        spins += 1
        if spins > _SPINS:
            _call(give_way, 0)


@subroutine
def _run(first: int, end: int, give_way: int) -> None:
    while first < end:
        stop = first + STEP_BYTES
        while stop < end and words(stop)[steps.ALONGSIDE]:
            stop += STEP_BYTES
        state = first + steps.STATE * 8
        if _fetch_add(state, 1) < _CLOSED:
            for step in range(first, stop, STEP_BYTES):
                _call(words(step)[steps.KERNEL], step + steps.JOB * 8)
            if _fetch_add(state, -1) == 1:
                _exchange(state, 0, _CLOSED)  # if another thread has just entered, it closes the phase as it leaves
            _wait(state, _CLOSED, give_way)
        first = stop


def program_kernel(job: Any) -> None:
    """Run the steps between two addresses. `give_way` is the system's function that yields a core."""
    first, end, give_way = fields(job, 3)
    _run(first, end, give_way)


def experts_kernel(job: Any) -> None:
    """Run each piece whose expert has addresses in `table`.

    A thread takes a slot of scratch memory, and then whole pieces, which keeps their activations in its own cache. When
    none is left it joins the pieces that others are running. `templates` has a program for each count of tokens: its
    number of steps, its words, and the variable that each word adds.
    """
    pieces, picks, table, columns, x, out, out_bytes, templates, programs, program_bytes = fields(job, 14)[:10]
    slots, slot_bytes, slot_count, give_way = fields(job, 14)[10:]
    count, slot = words(pieces)[0], next_task(job)
    variables = words(stack_floats(_VARIABLE_FLOATS))
    for turn in range(0 if slot < slot_count else count, 2 * count):
        index = turn if turn < count else (turn + slot) % count
        piece, program = pieces + (1 + index) * PIECE_BYTES, programs + index * program_bytes
        state, first = piece + steps.PIECE_STATE * 8, words(piece)[steps.PIECE_FIRST]
        addresses = words(table + words(piece)[steps.PIECE_EXPERT] * columns * 8)
        if not addresses[0] or _read(state) == _DONE:
            continue
        template = words(words(templates)[words(piece)[steps.PIECE_COUNT]])
        size = template[0] * STEP_WORDS
        if turn >= count:
            _wait(state, _READY, give_way)
        elif _exchange(state, _FREE, _CLAIMED):
            variables[0] = 0
            variables[steps.SCRATCH] = slots + slot * slot_bytes
            variables[steps.PIECE_INPUT] = x
            variables[steps.PIECE_PICKS] = picks + first * 8
            variables[steps.PIECE_TOKENS] = words(piece)[steps.PIECE_COUNT]
            variables[steps.PIECE_OUTPUT] = out + first * out_bytes
            for column in range(columns):
                variables[steps.PIECE_ADDRESSES + column] = addresses[column]
            for word in range(size):
                words(program)[word] = template[1 + word] + variables[template[1 + size + word]]
            _exchange(state, _CLAIMED, _READY)
        else:
            continue
        _run(program, program + size * 8, give_way)
        _exchange(state, _READY, _DONE)
