"""A libnccl beneath NVIDIA's own bindings. MPI moves the data when the stream gets that far."""

import ctypes
import os
import sys
from ctypes import c_int, c_size_t, c_void_p

import cuda_simulator
import ml_dtypes
import numpy as np

from sampan.distributed import world

LIBRARY = cuda_simulator.FOLDER / "libnccl.so.2"
DTYPES = {1: np.uint8, 2: np.int32, 4: np.int64, 6: np.float16, 7: np.float32, 8: np.float64}
DTYPES[9] = ml_dtypes.bfloat16
ID_BYTES = 128

calls = []  # the names of the collectives so far
_groups = []  # a communicator's handle is its position here, plus one
_kept = []  # nothing else holds a reference to a callback


def build():
    source = cuda_simulator.HERE / "nccl.cpp"
    cuda_simulator.build_library(LIBRARY, source, f"-Wl,-soname,{LIBRARY.name}")


def install():
    library = ctypes.CDLL(LIBRARY)
    ends = c_void_p, c_void_p  # of a transfer; and the communicator and the stream
    for function, *parameters in (
        (get_unique_id, c_void_p),
        (init_rank, ctypes.POINTER(c_size_t), c_int, c_int, c_void_p),
        (all_reduce, *ends, c_size_t, c_int, c_int, *ends),
        (all_gather, *ends, c_size_t, c_int, *ends),
        (broadcast, *ends, c_size_t, c_int, c_int, *ends),
    ):
        _kept.append(ctypes.CFUNCTYPE(None, *parameters)(_fatal(function)))
        address = ctypes.cast(_kept[-1], c_void_p).value
        c_void_p.in_dll(library, f"on_{function.__name__}").value = address


def get_unique_id(out):
    ctypes.memmove(out, os.urandom(ID_BYTES), ID_BYTES)


def init_rank(out, size, rank, unique_id):
    """All ranks of the job must be making a communicator."""
    ids = world().gather_values(ctypes.string_at(unique_id, ID_BYTES).hex())
    _groups.append(world().split(ids.index(ids[world().rank])))
    assert (_groups[-1].rank, _groups[-1].size) == (rank, size)
    out[0] = len(_groups)


def all_reduce(source, out, count, kind, operation, handle, stream):
    assert operation == 0
    arrays = [_array(address, count, kind) for address in (source, out)]
    _enqueue("all_reduce", stream, lambda: _groups[handle - 1]._start_sum(*arrays).wait())


def all_gather(source, out, count, kind, handle, stream):
    group = _groups[handle - 1]
    arrays = _array(source, count, kind), _array(out, count * group.size, kind)
    _enqueue("all_gather", stream, lambda: group._start_gather(*arrays).wait())


def broadcast(source, out, count, kind, root, handle, stream):
    group, received = _groups[handle - 1], _array(out, count, kind)

    def run():
        if group.rank == root:
            received[...] = _array(source, count, kind)
        group.broadcast(received, root)

    _enqueue("broadcast", stream, run)


def _array(address, count, kind):
    nbytes = count * np.dtype(DTYPES[kind]).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), DTYPES[kind])


def _enqueue(name, stream, work):
    """Most work runs as late as it may, and some as early, to find any missing event."""
    calls.append(name)
    _kept.append(ctypes.CFUNCTYPE(None)(_fatal(work)))
    cuda_simulator.driver.enqueue_function(c_void_p(stream), _kept[-1])
    if len(calls) % 3 == 0:
        cuda_simulator.driver.cuStreamSynchronize(c_void_p(stream))


def _fatal(function):
    """ctypes would print an exception and go on."""

    def guarded(*arguments):
        try:
            function(*arguments)
        except BaseException as error:
            print("a rule of NCCL is broken:", repr(error), flush=True, file=sys.stderr)
            os.abort()

    return guarded
