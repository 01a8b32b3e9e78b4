"""Streams here do nothing until they are waited for, so a missing wait always shows."""

import itertools
import os
import threading
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
from gpu_rules import Owned, alive, calls, demand, demand_context, fails

event_flags = SimpleNamespace(DISABLE_TIMING=2)
POISON = 0xFF  # NaN as a float

_thread = threading.local()
_handles = itertools.count(256, 256)
_allocations = weakref.WeakValueDictionary()
_streams = weakref.WeakValueDictionary()
_state = SimpleNamespace(initialised=False, poisoned=False, queued=0)


class Error(Exception):
    pass


def _call(name):
    if fails(name) or _state.poisoned:
        raise Error(f"{name} failed")


def init(flags=0):
    _call("init")
    _state.initialised = True


def get_driver_version():
    return int(os.environ.get("GPU_DOUBLE_DRIVER", "12060"))


class Device:
    def __init__(self, number):
        demand(_state.initialised, "CUDA was not initialised")

    def name(self):
        return os.environ.get("GPU_DOUBLE_NAME", "Double")

    def compute_capability(self):
        return 8, 7

    def retain_primary_context(self):
        if fails("retain_primary_context"):
            raise Error("retain_primary_context failed")
        alive["Context"] += 1
        return Context()


class Context:
    @staticmethod
    def get_current():
        return getattr(_thread, "context", None)

    def push(self):
        demand(Context.get_current() is None, "a context is already current")
        _thread.context = self

    @staticmethod
    def pop():
        demand_context()
        _thread.context = None

    def detach(self):
        demand(Context.get_current() is None, "detached before it was popped")
        alive["Context"] -= 1
        demand(not +alive, f"detached before {list(+alive)}")


class Stream(Owned):
    _outlives = ("IExecutionContext", "DeviceAllocation")

    def __init__(self, flags=0):
        _call("Stream")
        super().__init__()
        self.handle = next(_handles)
        self._work = deque()
        _streams[self.handle] = self

    def wait_for_event(self, event):
        event._use()
        demand(event._mark, "waiting for an event that was never recorded")
        handle, mark = event._mark
        self._enqueue(lambda: _streams[handle]._advance(mark))

    def synchronize(self):
        self._use()
        if fails("synchronize") or _state.poisoned:
            _state.poisoned, _state.queued = True, 0
            raise Error("cuStreamSynchronize failed: an illegal memory access was encountered")
        self._advance(next(_handles))

    def _enqueue(self, step):
        self._use()
        _state.queued += 1
        self._work.append((next(_handles), step))

    def _advance(self, mark):
        while self._work and self._work[0][0] < mark:
            _state.queued -= 1
            self._work.popleft()[1]()


class Event(Owned):
    def __init__(self, flags=0):
        super().__init__()
        self._mark = None

    def record(self, stream=None):
        self._use()
        self._mark = stream.handle, next(_handles)


class DeviceAllocation(Owned):
    _outlives = ("IExecutionContext", "ICudaEngine", "Runtime")

    def __init__(self, size):
        super().__init__()
        self._address = next(_handles)
        self._bytes = np.full(size, POISON, np.uint8)
        self._writes_due = 0
        _allocations[self._address] = self

    def __int__(self):
        return self._address

    def free(self):
        self._release()
        demand_idle()


class PagelockedHostAllocation(Owned):
    def __init__(self, size):
        super().__init__()
        self._bytes = np.full(size, POISON, np.uint8)
        self.__array_interface__ = self._bytes.__array_interface__


def mem_alloc(bytes):
    _call("mem_alloc")
    return DeviceAllocation(bytes)


def pagelocked_empty(shape, dtype, order="C", mem_flags=0):
    _call("pagelocked_empty")
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.asarray(PagelockedHostAllocation(size)).view(dtype).reshape(shape)


def memcpy_htod_async(dest, src, stream=None):
    _call("memcpy_htod_async")
    host, address = _pinned(src), int(dest)
    before = host.copy()

    def copy():
        demand(np.array_equal(host, before), "a buffer was changed during its upload")
        _write(address, host)

    _allocation(address)._writes_due += 1
    stream._enqueue(copy)


def memcpy_dtoh_async(dest, src, stream=None):
    _call("memcpy_dtoh_async")
    host, address = _pinned(dest), int(src)
    host[:] = POISON
    _allocation(address)
    stream._enqueue(lambda: np.copyto(host, _read(address, len(host))))


def launch(handle, source, size, target, kernel):
    """Not in PyCUDA: how TensorRT's double puts its work on a stream."""
    demand(handle in _streams, "not the handle of a live, non-default stream")
    _allocation(source)
    _allocation(target)._writes_due += 1
    calls[f"stream {handle}"] += 1
    _streams[handle]._enqueue(lambda: _write(target, kernel(_read(source, size))))


def demand_idle():
    """Not in PyCUDA."""
    demand(_state.poisoned or not _state.queued, "released before its work was synchronised")


def _pinned(array):
    demand(array.flags.c_contiguous, "copies ignore strides")
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    demand(isinstance(owner, PagelockedHostAllocation), "an asynchronous copy of pageable memory")
    return array.reshape(-1).view(np.uint8)


def _allocation(address):
    demand(address in _allocations, "DeviceAllocation used after it was freed")
    _allocations[address]._use()
    return _allocations[address]


def _read(address, size):
    allocation = _allocation(address)
    demand(size <= len(allocation._bytes), "a read past the end of a buffer")
    demand(not allocation._writes_due, "a read that does not wait for another stream's write")
    return allocation._bytes[:size]


def _write(address, content):
    allocation = _allocation(address)
    demand(len(content) <= len(allocation._bytes), "a write past the end of a buffer")
    allocation._bytes[: len(content)] = content
    allocation._writes_due -= 1
