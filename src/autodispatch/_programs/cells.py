"""Recurrent cells as graphs, with PyTorch's equations and order of gates.

A cell's parameters are W and b for its input, and then W and b for its state. Each W holds all the
gates side by side, so a step is two wide products.
"""

from functools import lru_cache

from autodispatch._graph import layout
from autodispatch._graph.graph import Footprint, Graph, Port, Result
from autodispatch._graph.node import Node, apply, placeholder, weights
from autodispatch._graph.pointwise import sigmoid
from autodispatch._ir.program import MatrixLayout


def cell_matrices(n_in: int, n_hidden: int, n_gates: int) -> tuple[MatrixLayout, MatrixLayout]:
    of_input = MatrixLayout(0, n_in, n_gates * n_hidden, True)
    return of_input, MatrixLayout(of_input.stop, n_hidden, n_gates * n_hidden, True)


def _affine(x: Node, matrix: MatrixLayout) -> Node:
    w, b = weights(0, matrix.start, matrix.size), weights(0, matrix.bias_start, matrix.n_out)
    return layout.dense(x, w, b)


def _gates(z: Node, width: int) -> list[Node]:
    return [layout.section(z, start, width) for start in range(0, z.width, width)]


def _graph(matrices: tuple[MatrixLayout, MatrixLayout], state: list[Node], dtype: str) -> Graph:
    """(x, *state) -> the new `state`"""
    n_params, shape = matrices[1].stop, (matrices[1].n_in,)
    part = Footprint(n_params, n_params, 1, tuple((each.start, each.size) for each in matrices))
    ports = Port((matrices[0].n_in,)), *[Port(shape)] * len(state)
    return Graph(ports, (part,), tuple(Result(each, shape) for each in state), dtype)


@lru_cache(maxsize=256)
def gru_graph(n_in: int, n_hidden: int, dtype: str) -> Graph:
    """n = tanh(x_n + r h_n), and h' = (1 - z) n + z h, with gates r and z."""
    matrices = cell_matrices(n_in, n_hidden, 3)
    x, h = placeholder(0, n_in), placeholder(1, n_hidden)
    x_r, x_z, x_n = _gates(_affine(x, matrices[0]), n_hidden)
    h_r, h_z, h_n = _gates(_affine(h, matrices[1]), n_hidden)
    n = apply("tanh", x_n + sigmoid(x_r + h_r) * h_n)
    return _graph(matrices, [n + sigmoid(x_z + h_z) * (h - n)], dtype)


@lru_cache(maxsize=256)
def lstm_graph(n_in: int, n_hidden: int, dtype: str) -> Graph:
    """c' = f c + i tanh(g), and h' = o tanh(c'), with gates i, f and o."""
    matrices = cell_matrices(n_in, n_hidden, 4)
    x, h, c = placeholder(0, n_in), placeholder(1, n_hidden), placeholder(2, n_hidden)
    i, f, g, o = _gates(_affine(x, matrices[0]) + _affine(h, matrices[1]), n_hidden)
    c = sigmoid(f) * c + sigmoid(i) * apply("tanh", g)
    return _graph(matrices, [sigmoid(o) * apply("tanh", c), c], dtype)
