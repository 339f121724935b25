"""The `Frame` of a call, in which the launcher and the native entry gather a kernel's operands."""

from autodispatch._routes.cpu.abi import Frame, Header
from autodispatch._routes.cpu.codegen.code import ADDRESS, WORD, Int, Pointer


def stack_words(count: Int) -> Pointer:
    """As many words as a call turns out to need, until its function returns."""
    memory = count.code.builder.alloca(WORD, count.value)
    memory.type = ADDRESS
    return Pointer(count.code, memory, WORD)


def new_frame(header: Pointer) -> Pointer:
    """A frame for one iteration, with its operands yet to be filled in."""
    frame = stack_words(header[Header.N_OPERANDS] + Frame.OPERANDS)
    frame[Frame.HEADER], frame[Frame.FIRST], frame[Frame.STOP] = header, 0, 1
    return frame
