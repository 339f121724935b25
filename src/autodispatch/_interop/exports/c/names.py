"""The only text from a user or a file that reaches C: a checked name, and words in comments."""

import re
from typing import Any

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum explicit export
    extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using
    virtual void volatile wchar_t while xor xor_eq
"""
#: Each also with the suffix of another precision.
_MATHS = """
    acos acosh asin asinh atan atan2 atanh cabs carg cbrt ceil cexp cimag clog conj copysign cos
    cosh cpow creal csqrt drem erf erfc exp exp10 exp2 expm1 fabs fadd fdim fdiv finite floor fma
    fmax fmin fmod fmul frexp fsub gamma hypot ilogb isinf isnan j0 j1 jn ldexp lgamma llrint
    llround log log10 log1p log2 logb lrint lround modf nan nearbyint nextafter nextdown nexttoward
    nextup pow remainder remquo rint round roundeven scalb scalbln scalbn significand sin sincos
    sinh sqrt tan tanh tgamma trunc y0 y1 yn
"""
#: What compilers or math.h define, and what a program's own calls to the C library would meet.
_LIBRARY = """
    INFINITY NAN NULL abort abs alloca assert calloc clock close div double_t errno exit ffs
    float_t fork fpclassify free index isalnum isalpha isdigit isfinite isgreater isless islower
    isnormal isspace isunordered isupper labs linux llabs main malloc math_errhandling memchr memcmp
    memcpy memmove memset open printf putc putchar puts rand random read realloc remove rename
    rindex scanf select signal signbit signgam size_t sleep snprintf sprintf std strcat strchr
    strcmp strcpy strlen system time tolower toupper unix write
"""
_TAKEN = re.compile(
    "|".join([*_KEYWORDS.split(), *_LIBRARY.split(), *(f"{f}[fl]?" for f in _MATHS.split())])
    + "|(_|M_|FP_|HUGE_VAL|MATH_ERR).*"
)


def checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}; pass a C identifier as a string, such as 'policy'")
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(
            f"the name {name!r} is no C identifier; give a name of ASCII letters, digits and "
            f"underscores that starts with a letter"
        )
    if _TAKEN.fullmatch(name):
        raise ValueError(f"the name {name!r} is reserved in C or C++; give another name")
    return name


def for_comment(text: str) -> str:
    """With nothing that could end a comment, join lines or make a trigraph."""
    return re.sub(r"[^A-Za-z0-9_ .-]", "_", text[:60])
