"""Chains and ensembles in a file."""

from autodispatch._interop import limits
from autodispatch._interop.files import layers, streams
from autodispatch._interop.files.entries import Entry, Fields
from autodispatch._interop.files.saving import Saving
from autodispatch._models.ensemble.ensemble import Ensemble
from autodispatch._models.nn.chain import Chain
from autodispatch._models.nn.network import Network
from autodispatch._models.parts.blueprints import structure_of
from autodispatch._models.parts.net import net_of

DTYPES = "float32", "float64"


def describe(network: Network, saving: Saving) -> Fields:
    net = net_of(network)
    members, weights = layers.Members(net.members, net.dtype.name), saving.params(network)
    described = layers.describe(net.blueprints, members, iter(network.unflatten(weights)))
    fields: Fields = {"dtype": net.dtype.name, "layers": described}
    if net.structure.frozen:
        fields["frozen"] = net.structure.frozen
    if net.masks is not None:
        fields["masks"] = streams.describe(net.masks, saving)
    if net.columns is not None:
        fields["columns"] = net.columns
    if net.members:
        fields["ensemble"] = {"members": net.members[0], "diverged": net.diverged}
    return fields


def read(entry: Entry) -> Chain | Ensemble:
    ensemble = entry.entry("ensemble") if "ensemble" in entry else None
    axes = () if ensemble is None else (ensemble.whole("members", 1),)
    members = layers.Members(axes, entry.word("dtype", DTYPES))
    blueprints = layers.read(entry, members)
    # One number in the file may stand for a whole row of constants.
    structure = structure_of(blueprints[0], members.dtype)
    n_constants = members.size * (structure.n_weights - structure.n_params)
    entry.spend(n_constants, limits.MAX_TOTAL_VALUES, "constants in its layers")
    chains = [Chain(*own, dtype=members.dtype, seed=0) for own in blueprints]
    network = chains[0] if ensemble is None else Ensemble(chains)
    net = net_of(network)
    if ensemble is not None:
        net.diverged = tuple(sorted(set(ensemble.wholes("diverged", 0, len(chains)))))
    if structure.has_dropout:
        net.masks = streams.read(entry.entry("masks"), axes)
    if "frozen" in entry:
        net.freeze(entry.wholes("frozen", 0, len(structure.layers)))
    if "columns" in entry:
        net.columns = tuple(entry.texts("columns"))
        if len(net.columns) != net.structure.n_in:
            raise ValueError(
                f"its columns are {limits.quoted(net.columns)}, not a name for each of "
                f"{net.structure.n_in} features"
            )
    return type(network)._of(net)  # It keeps the stream of masks at hand.
