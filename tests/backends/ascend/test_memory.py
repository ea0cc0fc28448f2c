import ctypes
import mmap

import numpy as np
import pytest

from npubench.backends.ascend import acl

from support.ascend import checked, malloc, misuse, start

pytestmark = pytest.mark.usefixtures("started")


@pytest.fixture
def started(sim):
    start()


def test_round_trip_through_real_addresses(sim):
    (device, size), source, target = malloc(10_000), np.arange(2500, dtype=np.int32), bytes(10_000)
    assert device % 64 == 0
    assert acl.rt.memcpy(device, size, source.ctypes.data, size, 1) == 0
    assert acl.rt.memset(device + 4, 4, 0xFF, 4) == 0
    assert acl.rt.memcpy(acl.util.bytes_to_ptr(target), size, device, size, 2) == 0
    assert np.frombuffer(target, np.int32).tolist() == [0, -1, *range(2, 2500)]
    assert not misuse(sim)


def test_fresh_memory_holds_no_zeros_to_count_on():
    (device, size), seen = malloc(4096), np.zeros(4096, np.uint8)
    assert acl.rt.memcpy(seen.ctypes.data, size, device, size, 2) == 0
    assert seen.all()


def test_the_address_of_a_dropped_object_still_works():
    pointer = acl.util.bytes_to_ptr(np.full(1 << 20, 7, np.uint8).tobytes())
    assert acl.util.ptr_to_bytes(pointer, 1 << 20) == b"\7" * (1 << 20)


def test_an_array_on_freed_host_memory_keeps_its_values():
    host = checked(acl.rt.malloc_host(8))
    acl.rt.memset(host, 8, 1, 8)
    array = acl.util.ptr_to_numpy(host, (2, 2), 4)
    assert acl.rt.free_host(host) == 0
    assert array.tolist() == [[257, 257]] * 2


def test_bad_allocations_and_frees(sim):
    device, dvpp = malloc(8)[0], checked(acl.media.dvpp_malloc(8))
    assert acl.rt.malloc(0, 0) == (0, 100000)
    assert acl.rt.malloc(1 << 40, 0) == (0, 207001)
    assert acl.rt.free(0) == 100000
    assert acl.rt.free(dvpp) == 107000
    assert acl.rt.free(device + 4) == 107000
    assert acl.rt.free(device) == 0
    assert acl.rt.free(device) == 107000
    assert acl.rt.memset(device, 8, 0, 8) == 107000
    kinds = "bad-argument out-of-memory null-pointer wrong-free bad-pointer double-free use-after-free"
    assert misuse(sim) == [("error", kind) for kind in kinds.split()]
    assert "acl.media.dvpp_free" in sim.problems()[3]


def test_free_memory_follows_allocations():
    free, total, _ = acl.rt.get_mem_info(0)
    address, _ = malloc(1000)
    assert acl.rt.get_mem_info(0) == (free - 1000, total, 0)
    acl.rt.free(address)
    assert acl.rt.get_mem_info(0)[0] == free


def test_bad_copies_fail_without_a_crash():
    (device, _), host = malloc(8192), np.zeros(16384, np.uint8)
    read_only = mmap.mmap(-1, 4096, prot=mmap.PROT_READ)
    for arguments in [
        (device, 8, host.ctypes.data, 16),
        (device, 16384, host.ctypes.data, 8193),
        (host.ctypes.data, 16384, device + 8190, 4),
        (device, 8, 0, 8),
        (device, 8, 4096, 8),
        (4096, 8, device, 8),
        (device, 8, -8, 8),
        (device, 8, 1 << 70, 8),
        (np.frombuffer(read_only, np.uint8).ctypes.data, 8, device, 8),
        (acl.util.bytes_to_ptr(bytes(100)), 8192, device, 8192),
    ]:
        assert acl.rt.memcpy(*arguments, 4) == 107000
    assert acl.rt.memcpy(0, 0, 0, 0, 1) == 0
    with pytest.raises(RuntimeError, match="ptr_to_bytes"):
        acl.util.ptr_to_bytes(4096, 8)


def test_what_the_real_runtime_tolerates_is_a_warning(sim):
    device, _ = malloc(4)
    source = ctypes.create_string_buffer(b"abcd")
    assert acl.rt.memcpy(device, 4, ctypes.addressof(source), 4, 2) == 0
    assert acl.util.ptr_to_bytes(device, 4) == b"abcd"
    acl.util.numpy_to_ptr(np.zeros((2, 3)).T)
    assert misuse(sim) == [("warning", kind) for kind in ("copy-kind", "device-pointer", "not-contiguous")]
