"""NumPy, with the backward pass written out and temporaries reused."""

import numpy as np
from jobs import Runner, flatten

ACTIVATE = {"relu": lambda z: np.maximum(z, 0, out=z), "tanh": lambda z: np.tanh(z, out=z)}
SLOPE = {"relu": lambda h: h > 0, "tanh": lambda h: 1 - h * h}


def activations(job):
    *hidden, (last_w, last_b) = job.weights
    activate, x = ACTIVATE.get(job.activation), job.x

    def run():
        layers = [x]
        for w, b in hidden:
            z = layers[-1] @ w
            z += b
            layers.append(activate(z) if activate else z)
        return layers, layers[-1] @ last_w + last_b

    return run


def forward(job):
    run = activations(job)
    return Runner(run, lambda: flatten(run()[1]))


def gradient(job):
    passes, slope, y, l2 = activations(job), SLOPE.get(job.activation), job.y, job.l2
    backwards = [w for w, _ in reversed(job.weights)]

    def run():
        layers, delta = passes()
        delta -= y
        loss, parts = np.vdot(delta, delta) / y.size, []
        delta *= 2 / y.size
        for w in backwards:
            h = layers.pop()
            dw = h.T @ delta
            if l2:
                dw += l2 * w
                loss += l2 / 2 * np.vdot(w, w)
            parts[:0] = dw, delta.sum(0)
            if layers:
                delta = delta @ w.T
                if slope:
                    delta *= slope(h)
        return loss, *parts

    return Runner(run, lambda: flatten(*run()))
