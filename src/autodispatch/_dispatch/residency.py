"""Weights and optimizer state: values that never change, kept wherever they have been used."""

from autodispatch._errors import RouteError
from autodispatch._routes import places
from autodispatch._routes.places import Array, Place
from autodispatch._routes.protocol import Fault


class Resident:
    """One value, with a copy at each place that has read it. An update makes a new Resident.

    `forgone` is the time that calls could have saved elsewhere: first those that only read this
    value, and then the run of updates that led to it.
    """

    __slots__ = ("copies", "forgone", "forgone_writing", "host", "n_bytes", "read_at")

    def __init__(self, array: Array, previous: "Resident | None" = None) -> None:
        place = places.place_of(array)
        self.copies: dict[Place, Array] = {place: array}
        self.host: Array | None = array if place is None else None
        self.n_bytes: int = array.nbytes
        self.forgone = 0.0
        self.forgone_writing: float = 0.0 if previous is None else previous.forgone_writing
        self.read_at: set[Place] = set()

    def on(self, place: Place) -> Array:
        if (array := self.copies.get(place)) is not None:
            return array
        if self.host is None:
            try:
                self.host = self.copies[None] = places.copy(next(iter(self.copies.values())), None)
            except Fault as fault:
                raise RouteError(
                    f"the only current copy of the weights or optimizer state was on a GPU that "
                    f"failed ({fault}); assign params, and make a new optimizer, to go on"
                ) from fault
        array = self.copies[place] = places.move(self.host, place)
        return array
