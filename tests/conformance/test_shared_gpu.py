"""A GPU that the library does not have to itself: a green context, a kernel of another stream, another device."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

from .harness import Call, assert_same_bits
from .harness.caches import normal
from .harness.cases import attention_call, indexer_call, merge_top_k_call

pytestmark = pytest.mark.gpu

# Each would like the largest cluster that it can get.
CALLS = {
    "select": lambda rng: indexer_call(rng, [(130_000, 1)], k=2048, pages=500),
    "select by groups": lambda rng: indexer_call(rng, [(600_000, 1)], heads=16, k=4000, pages=500),
    "small top_k": lambda rng: Call("top_k", x=normal(rng, (1, 130_000)), k=50),
    "top_k": lambda rng: Call("top_k", x=normal(rng, (1, 600_000)), k=4096),
    "top_k in runs": lambda rng: Call("top_k", x=normal(rng, (1, 130_000)), k=20_000),
    "merge_top_k": lambda rng: merge_top_k_call(rng, 40, 2048, 2048),
    "sample": lambda rng: Call("sample", logits=normal(rng, (1, 130_000)), top_p=0.9, seed=1),
    "sample with a large top_k": lambda rng: Call("sample", logits=normal(rng, (1, 130_000)), top_k=5000, seed=1),
    "attention in pairs": lambda rng: attention_call(rng, [(900, 1)] * 40, k=512).but(splits=2),
    "wide attention": lambda rng: attention_call(rng, [(3000, 2)], heads=128, layout="bf16_576"),
}
every_call = pytest.mark.parametrize("name", CALLS)

# Spins until the host sets its word, or ten seconds have passed.
HOLD = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry hold(.param .u64 word) {
  .reg .u64 address, deadline, now;
  .reg .u32 released;
  .reg .pred waits;
  ld.param.u64 address, [word];
  mov.u64 deadline, %globaltimer;
  add.u64 deadline, deadline, 10000000000;
again:
  nanosleep.u32 100000;
  ld.volatile.u32 released, [address];
  mov.u64 now, %globaltimer;
  setp.lt.u64 waits, now, deadline;
  setp.eq.and.u32 waits, released, 0, waits;
  @waits bra again;
}
"""


def driver(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def handle_from(name, *arguments):
    handle = ctypes.c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle


def green_stream(sms, flags):
    whole, part = ctypes.create_string_buffer(4096), ctypes.create_string_buffer(4096)
    driver("cuDeviceGetDevResource", 0, whole, 1)
    driver("cuDevSmResourceSplitByCount", part, ctypes.byref(ctypes.c_uint(1)), whole, None, flags, sms)
    context = handle_from("cuGreenCtxCreate", handle_from("cuDevResourceGenerateDesc", part, 1), 0, 1)
    return handle_from("cuGreenCtxStreamCreate", context, 1, 0).value, context


@every_call
def test_a_green_context_gives_the_same_bits(lib, rng, name):
    torch, call = lib.memory.torch, CALLS[name](rng)
    expected = lib.run(call)
    # The flag lets the driver take SMs from anywhere, which leaves only small clusters.
    for sms, flags in ((16, 0), (64, 0), (4, 1), (20, 1)):
        stream, context = green_stream(sms, flags)
        staged = lib.stage(call)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            staged.launch()
        driver("cuStreamSynchronize", ctypes.c_void_p(stream))
        assert_same_bits(staged.results(), expected)
        driver("cuStreamDestroy_v2", ctypes.c_void_p(stream))
        driver("cuGreenCtxDestroy", context)


@every_call
def test_a_call_ends_while_another_stream_holds_sms(lib, rng, name):
    torch, call = lib.memory.torch, CALLS[name](rng)
    expected, staged = lib.run(call), lib.stage(call)
    properties = torch.cuda.get_device_properties(0)
    hold = handle_from("cuModuleGetFunction", handle_from("cuModuleLoadData", HOLD), b"hold")
    shared_bytes = properties.shared_memory_per_block_optin
    driver("cuFuncSetAttribute", hold, 8, shared_bytes)
    word, other, own = torch.zeros(1, dtype=torch.int32, pin_memory=True), torch.cuda.Stream(), torch.cuda.Stream()
    address = ctypes.c_void_p(word.data_ptr())
    torch.cuda.synchronize()
    shape = (properties.multi_processor_count * 2 // 5, 1, 1, 1, 1, 1, shared_bytes)
    driver(
        "cuLaunchKernel",
        hold,
        *shape,
        ctypes.c_void_p(other.cuda_stream),
        ctypes.pointer(ctypes.pointer(address)),
        None,
    )
    with torch.cuda.stream(own):
        staged.launch()
    own.synchronize()
    was_held = not other.query()
    word[0] = 1
    torch.cuda.synchronize()
    assert was_held
    assert_same_bits(staged.results(), expected)


def test_a_new_thread_is_left_without_a_context(lib, rng):
    """Going back to the thread's default device would create a context there."""
    call = CALLS["small top_k"](rng)
    staged = lib.stage(call)

    def launch():
        staged.launch()
        return handle_from("cuCtxGetCurrent").value

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() is None
    lib.compare(call, staged.results())
