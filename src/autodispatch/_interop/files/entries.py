"""A file's description as a tree of entries. A tensor is named by the path to its entry."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from autodispatch._interop import limits
from autodispatch._interop.files.archive import Tensors
from autodispatch._interop.limits import quoted
from autodispatch._routes.places import Array

T = TypeVar("T")
#: An entry that is being written: JSON, with its arrays by name under `TENSORS`.
Fields = dict[str, Any]
TENSORS = "tensors"


def detach_tensors(tree: Any, path: str = "") -> Iterator[tuple[str, Array]]:
    """Takes the arrays out, which leaves JSON."""
    if isinstance(tree, dict):
        yield from ((path + name, array) for name, array in tree.pop(TENSORS, {}).items())
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(child, dict | list):
            yield from detach_tensors(child, f"{path}{key}.")


class Reading:
    """What one file's entries share: the tensors not yet taken, and the objects made so far."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = dict(tensors)
        self.objects: list[Any] = []
        self.entries: list[Entry] = []
        #: What has been used of each limit that is on the whole file.
        self.spent: dict[str, int] = {}

    def check_all_is_read(self, keys_too: bool) -> None:
        if self.tensors:
            raise ValueError(f"its tensor {quoted(min(self.tensors))} belongs to nothing in it")
        for entry in self.entries if keys_too else ():
            if entry.unread:
                raise ValueError(
                    f"it has {quoted(entry.path + min(entry.unread))}, which this release does not "
                    f"know; upgrade autodispatch to read a newer file"
                )


class Entry:
    """A JSON object from a file. Each value is checked as it is read."""

    def __init__(self, fields: Any, path: str, reading: Reading) -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"its {path[:-1] or 'description'} is {quoted(fields)}, not an object")
        self._fields, self.path, self.reading, self.unread = fields, path, reading, set(fields)
        reading.entries.append(self)

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def __getitem__(self, key: str) -> Any:
        """Unchecked: for a public constructor, which checks it as it would a user's."""
        if key not in self._fields:
            raise ValueError(f"it lacks {self.path}{key}")
        self.unread.discard(key)
        return self._fields[key]

    def checked(self, key: str, is_right: Callable[[Any], object], wanted: str) -> Any:
        if not is_right(value := self[key]):
            raise ValueError(f"its {self.path}{key} is {quoted(value)}, not {wanted}")
        return value

    def text(self, key: str) -> str:
        return str(self.checked(key, lambda value: type(value) is str, "a string"))

    def flag(self, key: str) -> bool:
        return bool(self.checked(key, lambda value: type(value) is bool, "true or false"))

    def word(self, key: str, vocabulary: Collection[str]) -> str:
        if (word := self.text(key)) not in vocabulary:
            raise ValueError(
                f"its {self.path}{key} is the unknown {quoted(word)}; "
                f"upgrade autodispatch to read a newer file"
            )
        return word

    def whole(self, key: str, low: int = 0, stop: int = 2**31) -> int:
        def is_right(value: Any) -> bool:
            return type(value) is int and low <= value < stop

        return int(self.checked(key, is_right, f"a whole number from {low} to {stop - 1:,}"))

    def _list(self, key: str, is_right: Callable[[Any], object], wanted: str) -> list[Any]:
        def is_list(value: Any) -> bool:
            return type(value) is list and all(map(is_right, value))

        return list(self.checked(key, is_list, f"a list of {wanted}"))

    def wholes(self, key: str, low: int = 0, stop: int = 2**31) -> list[int]:
        wanted = f"whole numbers from {low} to {stop - 1:,}"
        return self._list(key, lambda each: type(each) is int and low <= each < stop, wanted)

    def texts(self, key: str) -> list[str]:
        return self._list(key, lambda each: type(each) is str, "strings")

    def entry(self, key: str) -> "Entry":
        return Entry(self[key], f"{self.path}{key}.", self.reading)

    def entries(self, key: str, limit: int, what: str) -> list["Entry"]:
        """A list of them, of which the whole file may have `limit`."""
        listed = self.checked(key, lambda value: type(value) is list, "a list")
        self.spend(len(listed), limit, what)
        return [
            Entry(each, f"{self.path}{key}.{i}.", self.reading) for i, each in enumerate(listed)
        ]

    def spend(self, count: int, limit: int, what: str) -> None:
        """Count towards a limit on the whole file."""
        spent = self.reading.spent[what] = self.reading.spent.get(what, 0) + count
        limits.at_most(spent, limit, what)

    def object(self, key: str, kind: type[T]) -> T:
        """One that the file lists earlier, by its place."""
        return self._objects(key, [self.whole(key, 0, len(self.reading.objects))], kind)[0]

    def objects(self, key: str, kind: type[T]) -> list[T]:
        return self._objects(key, self.wholes(key, 0, len(self.reading.objects)), kind)

    def _objects(self, key: str, places: Sequence[int], kind: type[T]) -> list[T]:
        found = [self.reading.objects[place] for place in places]
        if len(set(places)) < len(places) or not all(isinstance(each, kind) for each in found):
            raise ValueError(f"its {self.path}{key} names an object twice, or one of a wrong type")
        return found

    def has_tensor(self, name: str) -> bool:
        return self.path + name in self.reading.tensors

    def tensor(self, name: str, dtype: Any, shape: Sequence[Any]) -> Array:
        """None is any dtype or length, and a last `...` any further axes. Each is taken once."""
        name, is_open = self.path + name, ... in shape
        if (array := self.reading.tensors.pop(name, None)) is None:
            raise ValueError(f"it lacks the tensor {name}")
        wanted, found = shape[: len(shape) - is_open], array.shape
        has_axes = len(found) >= len(wanted) if is_open else len(found) == len(wanted)
        fits = all(size in (None, length) for size, length in zip(wanted, found, strict=False))
        if (dtype is not None and array.dtype != dtype) or not has_axes or not fits:
            raise ValueError(
                f"its tensor {name} is {array.dtype} {found}, where its description calls for "
                f"{dtype or 'the shape'} {quoted(tuple(shape))}"
            )
        return array
