"""PyTorch in eager mode with its fused Adam, and torchdiffeq."""

import torch
from jobs import ATOL, RTOL, Runner, flatten
from torch.nn import functional

ACTIVATE = {"relu": torch.relu, "tanh": torch.tanh, "identity": lambda z: z}


class Model:
    """Bare tensors, which spares PyTorch the cost of its modules."""

    def __init__(self, job, device, trained=True):
        self.device, self.activate = device, ACTIVATE[job.activation]
        self.affine = torch.baddbmm if job.members else torch.addmm
        self.params = [self.put(array) for layer in job.weights for array in layer]
        if job.members:
            self.params = [torch.atleast_2d(p).repeat(job.members, 1, 1) for p in self.params]
        for param in self.params:
            param.requires_grad_(trained)
        *self.hidden, self.last = zip(self.params[::2], self.params[1::2], strict=True)

    def put(self, array):
        return torch.tensor(array, device=self.device)

    def __call__(self, h):
        for w, b in self.hidden:
            h = self.activate(self.affine(b, h, w))
        return self.affine(self.last[1], h, self.last[0])

    def runner(self, run):
        def waited():
            run()
            torch.cuda.synchronize()

        def answer():
            return flatten(*(tensor.detach().cpu().numpy() for tensor in run()))

        return Runner(run if self.device == "cpu" else waited, answer)


def forward(job, device="cpu"):
    model = Model(job, device, trained=False)
    x = model.put(job.x)
    return model.runner(lambda: (model(x),))


def gradient(job, device="cpu"):
    model = Model(job, device)
    x, y = model.put(job.x), model.put(job.y)

    def run():
        loss = functional.mse_loss(model(x), y)
        if job.l2:
            loss = loss + job.l2 / 2 * sum(w.square().sum() for w in model.params[::2])
        return loss, *torch.autograd.grad(loss, model.params)

    return model.runner(run)


def training(job, device="cpu"):
    model = Model(job, device)
    start = [param.detach().clone() for param in model.params]
    x, y = model.put(job.x), model.put(job.y)
    if job.members:
        x, y = x.expand(job.members, -1, -1), y.expand(job.members, -1, -1)
    axis = 1 if job.members else 0
    batches = list(zip(x.split(job.batch, axis), y.split(job.batch, axis), strict=True))
    criterion = functional.cross_entropy if job.classes else functional.mse_loss

    def run():
        for param, value in zip(model.params, start, strict=True):
            param.data.copy_(value)
        optimizer = torch.optim.Adam(model.params, fused=True)
        for inputs, targets in batches * job.epochs:
            optimizer.zero_grad()
            loss = criterion(model(inputs), targets)
            (loss * job.members if job.members else loss).backward()
            optimizer.step()
        return [param[-1] for param in model.params] if job.members else model.params

    return model.runner(run)


def ode(job, device="cpu"):
    from torchdiffeq import odeint

    if job.rows > 1:  # It has one step size for a whole batch, which is another problem.
        return None
    model = Model(job, device)
    ts, observed = model.put(job.ts), model.put(job.observed)[:, None]

    def run():
        solution = odeint(lambda t, u: model(u), observed[0], ts, rtol=RTOL, atol=ATOL)
        loss = functional.mse_loss(solution, observed)
        return loss, *torch.autograd.grad(loss, model.params)

    return model.runner(run)
