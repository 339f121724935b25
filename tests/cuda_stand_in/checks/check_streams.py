"""Work runs only when waited for, in the orders that CUDA promises and no others."""

from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import cupyx
import numpy as np
import pytest
import stand_in
from cupy.cuda import Stream, runtime
from samples import CUDA_ERRORS, add_one, launch, settled_zeros


def copy_async(target, source, n_bytes, stream):
    runtime.memcpyAsync(target, source, n_bytes, runtime.memcpyDefault, stream.ptr)


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_gives_stale_data(waits):
    x, y = settled_zeros(), settled_zeros()
    with Stream(non_blocking=True) as producer:
        add_one(x)
    with Stream(non_blocking=True) as consumer:
        if waits:
            consumer.wait_event(producer.record())
        launch("copy", x, y, threads=4)
        assert y.get().tolist() == [waits] * 4


@pytest.mark.parametrize("non_blocking", [False, True])
def test_the_null_stream_orders_blocking_streams_only(non_blocking):
    x, stream = settled_zeros(), Stream(non_blocking=non_blocking)
    with stream:
        add_one(x)
    assert x.get()[0] == (0 if non_blocking else 1)
    stream.synchronize()
    add_one(x)
    assert x.get(stream=stream)[0] == (1 if non_blocking else 2)


@pytest.mark.parametrize("pinned", [False, True])
def test_only_a_pageable_source_is_read_at_once(pinned):
    x, host = settled_zeros(), (cupyx.zeros_pinned if pinned else np.zeros)(4, "f")
    copy_async(x.data.ptr, host.ctypes.data, 16, Stream.null)
    host[:] = 1
    assert x.get()[0] == pinned


@pytest.mark.parametrize("pinned", [False, True])
def test_only_a_pageable_target_is_written_at_once(pinned):
    x, host = settled_zeros(), (cupyx.zeros_pinned if pinned else np.zeros)(4, "f")
    add_one(x)
    copy_async(host.ctypes.data, x.data.ptr, 16, Stream.null)
    assert host[0] == (not pinned)
    Stream.null.synchronize()
    assert host[0] == 1


def test_polling_ends():
    add_one(x := settled_zeros())
    event = Stream.null.record()
    assert not event.done
    assert any(event.done for _ in range(100))
    assert x.get().all()


def test_staging_buffers_do_not_pile_up():
    for _ in range(2000):
        cp.asarray(np.zeros(4))
    cp.cuda.Device().synchronize()
    cp.asarray(np.zeros(4))
    assert cp.get_default_pinned_memory_pool().n_free_blocks() < 100


def test_a_graph_counts_when_replayed_and_not_when_captured():
    x, host = settled_zeros(), cupyx.zeros_pinned(4, "f")
    with Stream(non_blocking=True) as stream, stand_in.counting() as seen:
        stream.begin_capture()
        copy_async(x.data.ptr, host.ctypes.data, 16, stream)
        add_one(x)
        add_one(x)
        copy_async(host.ctypes.data, x.data.ptr, 16, stream)
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch(stream)
        stream.synchronize()
    assert host.tolist() == [6] * 4
    expected = {"launch": 0, "graph_launch": 3, "graph_kernels": 6, "h2d": 3, "d2h": 3, "sync": 1}
    assert expected.items() <= seen.items()


@pytest.mark.parametrize(
    "offence",
    [
        lambda stream: runtime.streamSynchronize(stream.ptr),
        lambda stream: runtime.deviceSynchronize(),
        lambda stream: runtime.streamSynchronize(0),
    ],
)
def test_waiting_invalidates_a_capture(offence):
    stream = Stream()
    stream.begin_capture()
    with pytest.raises(CUDA_ERRORS, match="StreamCapture"):
        offence(stream)
    with pytest.raises(CUDA_ERRORS, match="StreamCaptureInvalidated"):
        stream.end_capture()


def test_a_forked_capture_must_rejoin():
    x, main, side = settled_zeros(), Stream(non_blocking=True), Stream(non_blocking=True)
    main.begin_capture()
    side.wait_event(main.record())
    with side:
        add_one(x)
    with pytest.raises(CUDA_ERRORS, match="Unjoined"):
        main.end_capture()


def test_python_threads_on_their_own_streams():
    def count_to(n):
        with Stream.ptds:
            x = cp.zeros(4, "f")
            for _ in range(n):
                add_one(x)
                x.get()
            return x.get()[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_to, range(200, 208))) == list(range(200, 208))
