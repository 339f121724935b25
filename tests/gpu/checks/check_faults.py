"""Each fault, injected by the stand-in, under MADE-UP prices that favour the GPU."""

import gc
import os
import warnings
from contextlib import contextmanager

import cupy as cp
import numpy as np
import oracle
import pytest
import stand_in
from cases import batch, network
from oracle import assert_close
from pricing_by_hand import impose_prices

import autodispatch as ad
from autodispatch._dispatch import environment
from autodispatch._dispatch.profile import installed
from autodispatch._routes.cuda import ROUTES, doctor
from autodispatch._routes.cuda.runtime import faults

PRICES = {"cupy-fused": 1, "cupy": 2, "numpy": 3}


@pytest.fixture(autouse=True)
def sound_gpu(monkeypatch):
    """Undoes what lasts, outside a test, as long as the process."""
    impose_prices(monkeypatch, lambda route, problem: PRICES.get(route, 9))
    assert [route.check() for route in ROUTES] == [None, None]
    yield
    stand_in.clear_faults()
    faults.set_aside.clear()
    installed._warned.clear()
    monkeypatch.undo()
    environment.refresh()


@contextmanager
def one_warning(match):
    with pytest.warns(ad.DispatchWarning, match=match) as caught:
        yield
    assert len(caught) == 1


def route_of_forward(net, x):
    """Checks the result too."""
    with ad.trace() as calls:
        y = net(x)
    assert type(y) is type(x)
    assert_close(cp.asnumpy(y), oracle.Net(net)(cp.asnumpy(x)), "float32")
    return calls[0].route


def leave_free(n_bytes):
    gc.collect()
    cp.get_default_memory_pool().free_all_blocks()
    stand_in.limit_memory(stand_in.counts()["used_bytes"] + n_bytes)


def test_short_of_memory_the_chunks_shrink(gpu_route):
    net, x = network(), batch(150_000)[0]
    leave_free(1 << 20)
    assert route_of_forward(net, x) == gpu_route


def test_out_of_memory_the_cpu_goes_on_from_the_state_on_the_gpu():
    nets, optimizers = [network(), network()], [ad.Adam(0.01), ad.Adam(0.01)]
    small, large = batch(20), batch(150_000)
    with ad.trace() as calls, one_warning("out of memory"):
        nets[0].step(*small, optimizers[0])
        leave_free(0)
        nets[0].fit(*large, optimizer=optimizers[0], epochs=1, batch_size=None)
        nets[0].fit(*large, optimizer=optimizers[0], epochs=1, batch_size=None)
        stand_in.limit_memory(None)
        nets[0].step(*small, optimizers[0])
    assert [each.route for each in calls] == ["cupy-fused", "numpy", "numpy", "cupy-fused"]
    with ad.use("numpy"):
        for data in (small, large, large, small):
            nets[1].step(*data, optimizers[1])
    assert_close(nets[0].params, nets[1].params, "float32", slack=10)


def test_out_of_memory_with_the_data_on_the_gpu_gives_gpu_results_still():
    net, x = ad.mlp([3, 300_000, 4], seed=0), cp.asarray(batch(2)[0])
    leave_free(1 << 16)
    with one_warning("out of memory"):
        assert route_of_forward(net, x) == "numpy"


def test_out_of_memory_on_a_forced_route_raises(gpu_route):
    net, (x, y) = network(), batch(150_000)
    before = net.params
    leave_free(0)
    with pytest.raises(ad.RouteError, match="out of memory"):
        net.fit(x, y, epochs=1)
    assert np.array_equal(net.params, before)


def test_no_room_for_the_result_is_a_route_error():
    x = cp.asarray(batch(150_000)[0])
    leave_free(0)
    with pytest.raises(ad.RouteError, match="out of memory"):
        network()(x)


def test_a_sticky_error_sets_the_gpu_aside_with_one_warning():
    net, x = network(), batch(20)[0]
    assert route_of_forward(net, x) == route_of_forward(net, x[:5]) == "cupy-fused"
    stand_in.fail(at_launch=1)
    with one_warning("IllegalAddress.*set aside"):
        assert [route_of_forward(net, rows) for rows in (x, x, x[:5], x[:9])] == ["numpy"] * 4
    assert "cupy" not in ad.routes()
    with ad.use("gpu"), pytest.raises(ad.RouteError, match="IllegalAddress"):
        net(x)


def test_a_sticky_error_on_a_forced_route_raises_and_changes_nothing(gpu_route):
    net, (x, y) = network(), batch(20)
    before = net.params
    stand_in.fail(at_launch=2)
    with pytest.raises(ad.RouteError, match="IllegalAddress"):
        net.step(x, y, ad.Adam())
    assert np.array_equal(net.params, before)


def test_a_step_that_fails_is_made_once_on_the_cpu():
    net, twin, (x, y) = network(), network(), batch(20)
    stand_in.fail(at_launch=3)
    with one_warning("set aside"):
        net.step(x, y, ad.Adam(0.01))
    twin.step(x, y, ad.Adam(0.01))
    assert np.array_equal(net.params, twin.params)


def test_data_on_a_failed_gpu_is_a_route_error():
    net, x = network(), cp.asarray(batch(20)[0])
    net(x)
    stand_in.fail()
    for _ in range(2):
        with warnings.catch_warnings(), pytest.raises(ad.RouteError, match="IllegalAddress"):
            warnings.simplefilter("ignore", ad.DispatchWarning)
            net(x)


def test_lost_weights_are_never_served_stale():
    net, (x, y) = network(), batch(20)
    saved = net.params
    net.step(x, y, ad.Adam(0.01))
    stand_in.fail()
    with one_warning("set aside"):
        for use in (lambda: net(x), lambda: net(x), lambda: net.params, lambda: net.loss(x, y)):
            with pytest.raises(ad.RouteError, match="assign params"):
                use()
        net.params = saved
        assert route_of_forward(net, x) == "numpy"


def test_a_fit_ends_with_its_weights_safe_on_the_host():
    net, optimizer, (x, y) = network(), ad.Adam(0.01), batch(20)
    net.fit(x, y, optimizer=optimizer, epochs=2)
    stand_in.fail()
    with one_warning("set aside"):
        assert np.isfinite(net.step(x, y, optimizer))


@pytest.mark.parametrize(
    ("corrupt", "wrong", "right"),
    [
        (lambda: stand_in.corrupt_kernels("fused"), "cupy-fused", "cupy"),
        (stand_in.corrupt_matmul, "cupy", "cupy-fused"),
    ],
)
def test_a_route_that_disagrees_with_the_cpu_is_never_chosen(monkeypatch, corrupt, wrong, right):
    monkeypatch.setitem(PRICES, wrong, 0.5)
    for route in ROUTES:
        route._agrees = False
    corrupt()
    net, x = network(), batch(20)[0]
    with one_warning(f"'{wrong}'.*disagrees with the CPU"):
        assert [route_of_forward(net, rows) for rows in (x, x, x[:5])] == [right] * 3
    with ad.use(wrong), pytest.raises(ad.RouteError, match="disagrees"):
        net(x)
    assert [each.what for each in doctor.diagnose() if not each.ok] == [wrong]


def test_a_forked_child_keeps_to_the_cpu_with_one_warning():
    net, on_gpu_only, (x, y) = network(), network(), batch(20)
    assert route_of_forward(net, x) == "cupy-fused"
    on_gpu_only.step(x, y, ad.Adam())
    if not (child := os.fork()):
        status = 1
        try:
            with one_warning("forked"):
                assert [route_of_forward(net, rows) for rows in (x, x[:5])] == ["numpy"] * 2
            with ad.use("cupy"), pytest.raises(ad.RouteError, match="spawn"):
                net(x)
            with pytest.raises(ad.RouteError, match="assign params"):
                on_gpu_only(x)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert route_of_forward(net, x) == "cupy-fused"
