import pytest

from engine.backends.failures import device_failure, explain
from engine.errors import Code, DeviceLostError, OutOfMemoryError

WHERE = " ; GPU=0 ; hostname=secret ; file=/onnxruntime_src/core/cuda_call.cc ; line=154 ; expr=cudaMalloc(&p, size); "


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("BFCArena::AllocateRawInternal Available memory of 133169152 is smaller than requested bytes of 8589934592", OutOfMemoryError),
        ("Failed to allocate memory for requested buffer of size 4096", OutOfMemoryError),
        (f"CUDA failure 2: out of memory{WHERE}", OutOfMemoryError),
        (f"CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED{WHERE}", OutOfMemoryError),
        ("CUDA out of memory. Tried to allocate 2.00 GiB.", OutOfMemoryError),
        ("CUDA error: out of memory", OutOfMemoryError),
        (f"CUDA failure 700: an illegal memory access was encountered{WHERE}", DeviceLostError),
        ("CUDA error: device-side assert triggered", DeviceLostError),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`", DeviceLostError),
        ("CUDA error: operation not permitted when stream is capturing", type(None)),
    ],
)  # fmt: skip
def test_what_the_pool_recovers_from(message, kind):
    assert type(device_failure(RuntimeError(message), "cuda:0")) is kind


def test_a_gpu_without_kernels_is_blamed_and_not_the_input():
    message = "while running Neg node. Name:'n' Status Message: CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available for execution on the device"  # fmt: skip
    error = explain(RuntimeError(message), "cuda:0")
    assert (error.code, "input" in error.detail) == (Code.DEVICE_UNAVAILABLE, False)


def test_the_cpu_is_never_lost_and_names_its_own_setting():
    assert device_failure(RuntimeError("device-side assert triggered"), "cpu") is None
    assert "--process-memory-mb" in device_failure(RuntimeError("std::bad_alloc"), "cpu").detail


def test_a_message_does_not_name_the_machine():
    assert (
        "invalid argument. Check" in explain(RuntimeError(f"CUDA failure 1: invalid argument{WHERE}"), "cuda:0").detail
    )
