"""What both doubles share: the record of broken rules, and faults on demand."""

import atexit
import os
import sys
import threading
from collections import Counter

violations = []
calls = Counter()
alive = Counter()


def demand(condition, rule):
    """Also recorded, since neither a destructor nor a broad `except` may hide it."""
    if not condition:
        violations.append(rule)
        raise AssertionError(rule)


def fails(call):
    """GPU_DOUBLE_FAULT=name fails every such call; name:N only those after the first N."""
    calls[call] += 1
    name, _, spared = os.environ.get("GPU_DOUBLE_FAULT", "").partition(":")
    return name == call and calls[call] > int(spared or 0)


def demand_context():
    from pycuda import driver

    demand(driver.Context.get_current() is not None, "no CUDA context is current on this thread")


class Owned:
    """Made, used and released on one thread, under its context, after whatever needs it."""

    _outlives = ()
    _thread = None

    def __init__(self):
        demand_context()
        self._thread = threading.get_ident()
        alive[type(self).__name__] += 1

    def _use(self):
        demand(self._thread is not None, f"{type(self).__name__} used after it was freed")
        demand(self._thread == threading.get_ident(), f"{type(self).__name__} on a wrong thread")
        demand_context()

    def _release(self):
        try:
            self._use()
        finally:
            self._thread = None
            alive[type(self).__name__] -= 1
        for kind in self._outlives:
            demand(not alive[kind], f"{type(self).__name__} released before {kind}")

    def __del__(self):
        if self._thread is not None:
            self._release()


def complaints():
    return violations + [f"{kind} was never released" for kind in +alive]


@atexit.register
def abort_if_broken():
    if found := complaints():
        print("GPU double:", *found, sep="\n", file=sys.stderr, flush=True)
        os._exit(134)
