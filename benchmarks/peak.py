"""The machine's peak rate: fused multiplications and additions that touch no memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pullback._backends.cpu.code import Code, Variable
from pullback._backends.cpu.machine_code import load
from pullback._backends.cpu.target import host
from pullback._backends.cpu.threads import team
from pullback._graph.types import float32

TURNS = 10_000_000


def operations_a_second():
    code, lanes, count = Code(host()), host().vector_bytes // 4, host().registers - 4
    places = [code.at(code.argument(0), n * lanes, float32) for n in range(count + 1)]
    factor, *values = (code.load(place, float32, lanes, lanes) for place in places)
    totals = [Variable(value) for value in values]
    with code.loop(code.begin, code.end):
        for total in totals:
            total.set(code.multiply_add(factor, factor, total.get()))
    for total, place in zip(totals, places, strict=False):
        code.store(total.get(), place, lanes)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)
    (function,) = load([code.function()], host()).values()
    kernel = signature(function.address)

    def work(_):
        zeros = np.zeros((count + 1) * lanes, float32)
        bases = np.array([zeros.ctypes.data])
        kernel(bases.ctypes.data, zeros.ctypes.data, 0, TURNS)

    def seconds():
        start = time.perf_counter()
        list(pool.map(work, range(team().size)))
        return time.perf_counter() - start

    with ThreadPoolExecutor(team().size) as pool:
        return 2 * lanes * count * TURNS * team().size / min(seconds() for _ in range(10))
