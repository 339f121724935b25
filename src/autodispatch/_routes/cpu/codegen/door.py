"""The native entry of the hottest calls: match the arguments, allocate the results, launch.

In Python those checks and allocations cost several times what a small kernel does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from autodispatch._routes.cpu.abi import (
    CACHE_LINE,
    ArrayFlag,
    ArrayWord,
    Door,
    Frame,
    Slot,
    SlotKind,
)
from autodispatch._routes.cpu.codegen.code import (
    ADDRESS,
    BIT,
    I32,
    WORD,
    Code,
    Index,
    Int,
    Pointer,
    Value,
)
from autodispatch._routes.cpu.codegen.frames import new_frame, stack_words
from autodispatch._routes.cpu.codegen.simd import TYPES

_PLAIN = ArrayFlag.C_CONTIGUOUS | ArrayFlag.ALIGNED


def define_enter(module: Any, name: str, run: Code) -> None:
    """enter(doors, args, n_args): a built-in function, by the METH_FASTCALL protocol.

    `doors` is a tuple of None and then tables. It goes through the first whose slots the arguments
    fit. It returns None if there is none, or if a float result is NaN, since that may be due to a
    bad value that Python should name.

    References are safe to borrow, even with no GIL: the caller holds this function, which holds the
    tuple, whose tables never change and keep all that they point to.
    """
    fits, go_through = _define_fits(module), _define_go_through(module, run)
    code = Code(module, name, [ADDRESS, ADDRESS, WORD], ADDRESS, exported=True)
    doors, args, n_args = code.arguments
    none = _object(code, "PyTuple_GetItem", doors, 0)
    with code.each(1, Int(code, code.call("PyTuple_Size", doors, result=WORD))) as index:
        door = _object(code, "PyTuple_GetItem", doors, index).follow(ArrayWord.DATA)
        with (
            code.when(n_args.equals(door[Door.N_ARGUMENTS])),
            code.when(code.call(fits, door, args)),
        ):
            code.builder.ret(code.call(go_through, door, args, none))
    code.builder.ret(_new_reference(none).value)


def _object(code: Code, function: str | Pointer | Code, *arguments: Any) -> Pointer:
    return Pointer(code, code.call(function, *arguments, result=ADDRESS), WORD)


def _slot(door: Pointer, index: Int) -> Pointer:
    return door + Door.SLOTS + index * Slot.SIZE


def _c_int(array: Pointer, word: int) -> Int:
    return Int(array.code, array.code.builder.zext((array + word).load(I32), WORD))


def _define_fits(module: Any) -> Code:
    code = Code(module, "fits", [ADDRESS, ADDRESS], BIT)
    door, args = code.arguments

    def require(condition: Value) -> None:
        with code.when(code.builder.not_(condition)):
            code.builder.ret(BIT(0))

    with code.each(0, door[Door.N_ARGUMENTS]) as i:
        slot, given = _slot(door, i), args.follow(i)
        with code.when(slot[Slot.KIND].equals(SlotKind.SAME)):
            require(given.address.equals(slot[Slot.OBJECT]))
        with code.when(slot[Slot.KIND].differs(SlotKind.SAME)):
            require(given[ArrayWord.TYPE].equals(door[Door.ARRAY_TYPE]))
            require(given[ArrayWord.DTYPE].equals(slot[Slot.OBJECT]))
            require((_c_int(given, ArrayWord.FLAGS) & _PLAIN).equals(_PLAIN))
            require(_c_int(given, ArrayWord.N_AXES).equals(slot[Slot.N_AXES]))
            with code.each(0, slot[Slot.N_AXES]) as axis:
                require(given.follow(ArrayWord.SHAPE)[axis].equals(slot[axis + Slot.SHAPE]))
    with (
        code.each(0, door[Door.N_ARGUMENTS]) as i,
        code.when(_slot(door, i)[Slot.KIND].equals(SlotKind.OUT)),
    ):
        require((_c_int(args.follow(i), ArrayWord.FLAGS) & ArrayFlag.WRITEABLE).differs(0))
        _require_apart(code, door, args, i, require)
    code.builder.ret(BIT(1))
    return code


def _require_apart(
    code: Code, door: Pointer, args: Pointer, index: Int, require: Callable[[Value], None]
) -> None:
    """That argument `index` overlaps no other array."""

    def span(i: Int) -> tuple[Int, Int]:
        start = args.follow(i)[ArrayWord.DATA]
        return start, start + _slot(door, i)[Slot.N_BYTES]

    with (
        code.each(0, door[Door.N_ARGUMENTS]) as i,
        code.when(i.differs(index)),
        code.when(_slot(door, i)[Slot.KIND].differs(SlotKind.SAME)),
    ):
        (start, stop), (other_start, other_stop) = span(index), span(i)
        require(code.builder.or_(stop <= other_start, other_stop <= start))


def _define_go_through(module: Any, run: Code) -> Code:
    """go_through(door, args, none) -> the results, or `none`, or null after an exception."""
    code = Code(module, "go_through", [ADDRESS, ADDRESS, ADDRESS], ADDRESS)
    door, args, none = code.arguments
    n_args, n_results = door[Door.N_ARGUMENTS], door[Door.N_RESULTS]
    frame, numbers = new_frame(door.follow(Door.HEADER)), stack_words(n_results)
    operands, results = frame + Frame.OPERANDS, _object(code, "PyTuple_New", n_results)

    def give_up(result: Value) -> None:
        code.call("Py_DecRef", results)
        code.builder.ret(result)

    def check(made: Pointer) -> Pointer:
        with code.when(made.address.equals(0)):
            give_up(made.value)
        return made

    def keep(index: Int, result: Pointer) -> None:
        code.call("PyTuple_SetItem", results, index, result, result=I32)

    check(results)
    with code.each(0, n_args) as i:
        slot = _slot(door, i)
        with code.when(slot[Slot.KIND].differs(SlotKind.SAME)):
            operands[slot[Slot.POSITION]] = args.follow(i)[ArrayWord.DATA]
        with code.when(slot[Slot.CARRIED].differs(0)):
            operands[slot[Slot.POSITION]] = slot.follow(Slot.CARRIED)[ArrayWord.DATA]

    with code.each(0, n_results) as i:
        slot = _slot(door, n_args + i)
        kind, position = slot[Slot.KIND], slot[Slot.POSITION]
        with code.when(kind.equals(SlotKind.SAME)):
            keep(i, _new_reference(slot.follow(Slot.OBJECT)))
        with code.when(kind.equals(SlotKind.FLOAT)):
            operands[position], numbers[i] = numbers + i, 0
        with code.when(kind.equals(SlotKind.ARRAY)):
            keep(i, array := check(_array_like(door, slot)))
            operands[position] = array[ArrayWord.DATA]
        with code.when(kind.equals(SlotKind.ALIGNED)):
            operands[position] = _aligned_like(door, slot, check, partial(keep, i))[ArrayWord.DATA]

    with code.when(Int(code, code.call(run, frame)).equals(0)):
        give_up(ADDRESS(None))
    with (
        code.each(0, n_results) as i,
        code.when(_slot(door, n_args + i)[Slot.KIND].equals(SlotKind.FLOAT)),
    ):
        number = (numbers + i).load(TYPES["float64"])
        with code.when(code.builder.fcmp_unordered("uno", number, number)):
            give_up(_new_reference(none).value)
        keep(i, check(_object(code, "PyFloat_FromDouble", number)))
    code.builder.ret(results.value)
    return code


def _new_reference(thing: Pointer) -> Pointer:
    thing.code.call("Py_IncRef", thing)
    return thing


def _new_array(
    door: Pointer, dtype: Pointer, n_axes: Int, shape: Pointer, data: Index = 0
) -> Pointer:
    """An array with memory of its own, or else a writable one on `data`."""
    code, null = door.code, ADDRESS(None)
    flags = I32(0 if isinstance(data, int) else _PLAIN | ArrayFlag.WRITEABLE)
    kind = door.follow(Door.ARRAY_TYPE), _new_reference(dtype)
    layout = code.builder.trunc(n_axes.value, I32), shape, null, code.integer(data).pointer(), flags
    return _object(code, door.follow(Door.NEW_ARRAY), *kind, *layout, null)


def _array_like(door: Pointer, slot: Pointer, data: Index = 0) -> Pointer:
    return _new_array(door, slot.follow(Slot.OBJECT), slot[Slot.N_AXES], slot + Slot.SHAPE, data)


def _aligned_like(
    door: Pointer,
    slot: Pointer,
    check: Callable[[Pointer], Pointer],
    keep: Callable[[Pointer], None],
) -> Pointer:
    """As `places.buffer`: a view that starts on a cache line, of bytes that it keeps alive."""
    code, length = door.code, door.code.stack(WORD)
    length[0] = slot[Slot.N_BYTES] + CACHE_LINE
    raw = check(_new_array(door, door.follow(Door.BYTE_DTYPE), code.integer(1), length))
    keep(raw)  # So that it is freed if the view cannot be made.
    view = check(_array_like(door, slot, (raw[ArrayWord.DATA] + (CACHE_LINE - 1)) & -CACHE_LINE))
    view[ArrayWord.BASE] = _new_reference(raw)
    keep(view)
    return view
