"""Reads the inner loops of NVIDIA's machine code, with nvdisasm. It needs no device."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator

from .nvrtc import cubin
from .toolchain import wheel_folder

_LABEL = re.compile(r"\.L_x_\d+")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9_]+)")


def inner_loops(source: str, arch: str) -> dict[str, list[Counter[str]]]:
    """For each kernel, the opcodes of each loop that holds no other loop."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin(source, arch))
        file.flush()
        command = [wheel_folder("cu13") / "bin" / "nvdisasm", "--print-code", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, *parts = re.split(r"^\.text\.(\w+):", listing, flags=re.MULTILINE)
    return {name: list(_loops(code)) for name, code in zip(parts[::2], parts[1::2], strict=True)}


def _loops(code: str) -> Iterator[Counter[str]]:
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    last_loop_end = 0
    for line in code.splitlines():
        if label := _LABEL.match(line):
            labels[label[0]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            opcodes.append(instruction[1])
            target = _LABEL.search(line)
            if instruction[1] == "BRA" and target and target[0] in labels:
                if labels[target[0]] >= last_loop_end:
                    yield Counter(opcodes[labels[target[0]] :])
                last_loop_end = len(opcodes)
