"""Each calling thread runs kernels on a second stack, which is freed when the thread ends.

Its own may have 32 KiB in all, and the kernel for a dozen layers' gradient can take 100 KiB.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from autodispatch._routes.cpu.abi import CACHE_LINE, Header
from autodispatch._routes.cpu.codegen.code import ADDRESS, I32, WORD, Int, Pointer

#: As much as Linux gives a thread. Unused pages cost nothing.
_KERNEL_STACK_BYTES = 8 << 20
#: Windows checks a stack against the thread's bounds, and reserves a large one whatever is asked.
_SWITCHES = sys.platform != "win32"
#: What a kernel can spare of the stack that it runs on.
SPARE_BYTES = _KERNEL_STACK_BYTES // 2 if _SWITCHES else 64 << 10


def kernel_stack(header: Pointer, *, has_gil: bool = True) -> Int:
    """This thread's, which its first call allocates. Or else return 0, and raise if it can."""
    code, key = header.code, header[Header.STACK_KEY]
    if not _SWITCHES:
        return code.integer(0)
    stack = code.stack(WORD)
    stack.store(code.call("pthread_getspecific", key, result=ADDRESS))
    with code.when(stack[0].equals(0)):
        stack.store(code.call("malloc", _KERNEL_STACK_BYTES, result=ADDRESS))
        status = code.call("pthread_setspecific", key, stack.follow(0), result=I32)
        failed = code.builder.icmp_signed("!=", status, I32(0))
        with code.when(code.builder.or_(failed, stack[0].equals(0))):
            code.call("free", stack.follow(0))
            if has_gil:
                code.call("PyErr_NoMemory", result=ADDRESS)
            code.builder.ret(WORD(0))
    return stack[0]


@contextmanager
def running_on(stack: Int) -> Iterator[None]:
    """Calls in this block use that stack. None may be to CPython, which watches its depth.

    The block must use `stack_words`, which makes LLVM find the function's own variables by a
    register other than the stack pointer.
    """
    code = stack.code
    own = code.call("llvm.stacksave.p0", result=ADDRESS)
    if _SWITCHES:
        code.call("llvm.stackrestore.p0", ((stack + _KERNEL_STACK_BYTES) & -CACHE_LINE).pointer())
    yield
    code.call("llvm.stackrestore.p0", own)
