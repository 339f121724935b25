"""Rewrites CUDA C as C++ for `device/prelude.h`, keeping every line where it was."""

import re
from collections.abc import Iterator, Sequence

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_ALIGNMENT = re.compile(rf"\b(?:__align__|alignas|__attribute__)\s*{_PARENTHESES}")
_LAUNCH_BOUNDS = re.compile(rf"\b__launch_bounds__\s*({_PARENTHESES})")
_SHARED = re.compile(
    rf"((?:(?:\b(?:extern|static|volatile)|{_ALIGNMENT.pattern})\s+)*)\b__shared__\b([^;]*);"
)
_COOPERATION = re.compile(r"__sync(?:threads|warp)|__(?:shfl\w*|ballot|any|all)_sync")


def is_made_by_cupy(source: str) -> bool:
    return "cupy/carray.cuh" in source


def lowered_names(name_expressions: Sequence[str]) -> dict[str, str]:
    """Give each C++ name of a kernel, such as `scale<float>`, a name fit for a symbol."""
    return {name: re.sub(r"\W", "_", name) + f"_{i}" for i, name in enumerate(name_expressions)}


def translate(source: str, name_expressions: Sequence[str] = ()) -> str:
    code = _COMMENT_OR_STRING.sub(lambda match: match[1] or _blank(match[0]), source)
    cooperates = bool(_COOPERATION.search(code))
    traits = f"{cooperates:d}, {is_made_by_cupy(source):d}"

    kernels = {name: (name, bounds) for name, bounds in _plain_kernels(code)}
    kernels |= {symbol: (name, "()") for name, symbol in lowered_names(name_expressions).items()}
    exports = [
        f"STAND_IN_EXPORT({symbol}) = "
        f"stand_in::describe<&{name}>(stand_in::max_threads{bounds}, {traits});"
        for symbol, (name, bounds) in kernels.items()
    ]
    return "\n".join([_SHARED.sub(_rewrite_shared, code), *exports, ""])


def _blank(text: str) -> str:
    return " " + "\n" * text.count("\n")


def _plain_kernels(code: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the launch bounds, in parentheses, of each kernel but templates."""
    for marker in re.finditer(r"\b__global__\b", code):
        start = max(code.rfind(end, 0, marker.start()) for end in ";{}") + 1
        head = re.compile(r"[^;{]*").match(code, start)[0]
        name = re.search(r"__global__[^(]*?(\w+)\s*\(", _LAUNCH_BOUNDS.sub(" ", head))
        if name and not re.search(r"\btemplate\s*<", head):
            bounds = _LAUNCH_BOUNDS.search(head)
            yield name[1], bounds[1] if bounds else "()"


def _rewrite_shared(match: re.Match[str]) -> str:
    """Blocks run one at a time, so a block's shared variables can be static ones."""
    declaration = " ".join(re.sub(r"\b(extern|static)\b", "", match[1] + match[2]).split())
    unaligned = _ALIGNMENT.sub("", declaration)
    if "extern" in match[1]:
        element, name = re.fullmatch(r"(.*?)(\w+) ?\[ ?\] ?", unaligned).groups()
        rewritten = f"{element}* const {name} = ({element}*)stand_in::dynamic_shared;"
    else:
        declarators = re.sub(r"<.*>", " ", re.sub(r"\[[^]]*\]", "", unaligned)).split(",")
        names = [re.findall(r"\w+", declarator)[-1] for declarator in declarators]
        claims = [
            f"claimed_{name} = stand_in::claim_shared(&{name}, sizeof {name})" for name in names
        ]
        rewritten = f"static {declaration}; const bool {', '.join(claims)};"
    return rewritten + _blank(match[0])
