"""Green contexts, which stand in for cards with fewer multiprocessors."""

import contextlib
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import verify
from attngen._families.attention.cases.coverage import FAMILIES
from attngen._harness.kernels import verify_kernel

PAGED = "q_paged_kv"
IGNORE_SM_COSCHEDULING = 1  # without which a partition has at least 8
COUNTS = [112, 80, 16, 4]
CASES = [
    Case(((1, 100),), layout=PAGED),
    Case(((1, 1000),), layout=PAGED, heads=32, kv_heads=8),
    Case(((1, 30_000),), layout=PAGED, heads=32, kv_heads=8),
    Case(((1, 2048),), repeat=4, layout=PAGED, heads=32, kv_heads=8),
    Case(((1, 9000), (4, 30), (2, 700)), layout=PAGED, ragged_q=True, kv_dtype="fp8"),
    Case(((1, 5000), (300, 900), (0, 0), (4, 2000)), layout=PAGED, ragged_q=True, return_softmax="lse"),
    Case(((100, 20_000),), layout=PAGED),
    Case(((700, 700), (300, 1000)), ragged_q=True, ragged_kv=True),
    Case(((1000, 1000),), repeat=2, dim=64),
    Case(((500, 500),), dtype="fp8"),
    Case(((1, 3000), (200, 700)), layout=PAGED, ragged_q=True, batch_invariant=True),
]


def checked(result):
    error, *values = result
    assert not error, error
    return values[0] if values else None


class ProductsOnTheWholeCard(TorchDispatchMode):
    """For the reference, since cuBLAS cannot launch its clusters on the smallest partitions."""

    def __init__(self, driver):
        super().__init__()
        self._driver = driver

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__ not in ("mm", "bmm", "addmm", "baddbmm"):
            return function(*arguments, **options or {})
        checked(self._driver.cuCtxSynchronize())
        part = checked(self._driver.cuCtxPopCurrent())
        result = function(*arguments, **options or {})
        checked(self._driver.cuCtxSynchronize())
        checked(self._driver.cuCtxPushCurrent(part))
        return result


@contextlib.contextmanager
def partition(count):
    """Makes a context with `count` multiprocessors current, and gives a stream of it."""
    driver = pytest.importorskip("cuda.bindings.driver")
    if count >= torch.cuda.get_device_properties().multi_processor_count:
        pytest.skip(f"the card has no more than {count} multiprocessors")
    torch.cuda.synchronize()
    device = checked(driver.cuCtxGetDevice())
    whole = checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    flags = IGNORE_SM_COSCHEDULING if count < 8 else 0
    part = checked(driver.cuDevSmResourceSplitByCount(1, whole, flags, count))[0]
    assert part.sm.smCount == count
    description = checked(driver.cuDevResourceGenerateDesc([part], 1))
    green = checked(
        driver.cuGreenCtxCreate(
            description, device, driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        )
    )
    context = checked(driver.cuCtxFromGreenCtx(green))
    stream = checked(driver.cuGreenCtxStreamCreate(green, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    checked(driver.cuCtxPushCurrent(context))
    try:
        with ProductsOnTheWholeCard(driver) if count < 8 else contextlib.nullcontext():
            yield torch.cuda.ExternalStream(int(stream))
        assert int(checked(driver.cuCtxGetCurrent())) == int(context)
    finally:
        checked(driver.cuCtxSynchronize())
        checked(driver.cuCtxPopCurrent())


@pytest.mark.parametrize("count", COUNTS)
def test_attention_keeps_to_its_plan_by_sm(cuda, count):
    major, minor = torch.cuda.get_device_capability()
    sm = 10 * major + minor
    with partition(count):
        for case in CASES:
            call = Call(case, cuda)
            verify(call)
            operation, arguments, options = call.bind()
            options.pop("workspace", None)
            assert attngen.explain(operation, *arguments, **options) == call.explain(sm=sm)
            size = attngen.workspace_size(operation, *arguments, sm=sm, **options)
            assert size >= attngen.workspace_size(operation, *arguments, **options)


@pytest.mark.parametrize("count", COUNTS)
def test_the_other_families(cuda, card_family, count):
    with partition(count):
        verify_kernel(random.Random(count).choice(card_family), cuda)


@pytest.mark.parametrize("count", COUNTS)
def test_a_sample_of_attention_kernels(cuda, built_kernels, count):
    with partition(count):
        for family in FAMILIES:
            kernels = [kernel for kernel in built_kernels if kernel["family"] == family]
            for kernel in random.Random(count).sample(kernels, min(len(kernels), 2)):
                verify_kernel(kernel, cuda)


def stalled_call(q, k):
    """Attention that would see zeros if it ran ahead of the stream's earlier work."""
    v = torch.zeros_like(k)
    attngen.attention(q, k, v)  # loading the kernel would wait
    torch.cuda._sleep(200_000_000)
    v.fill_(1)
    return attngen.attention(q, k, v)


def test_a_call_follows_the_earlier_work_of_its_context(cuda, queries):
    q, k = (torch.randn(1, n, 8, 128, dtype=torch.bfloat16, device=cuda) for n in (queries, 900))
    with partition(16) as stream:
        assert (stalled_call(q, k) == 1).all()
    with torch.cuda.stream(stream):  # while the primary context is current
        assert (stalled_call(q, k) == 1).all()


def test_a_partition_reports_bad_values(cuda):
    q = torch.randn(1, 1, 8, 128, dtype=torch.bfloat16, device=cuda)
    with partition(16):
        attngen.attention(q, q, q, kv_lens=torch.tensor([2], dtype=torch.int32, device=cuda))
    with pytest.raises(ValueError, match="kv_lens"):
        attngen.check()
