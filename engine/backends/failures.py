"""Names a graph's run-time checks, and translates the backends' errors into `GraphferryError`."""

from __future__ import annotations

import re

from engine.errors import Code, DeviceLostError, GraphferryError, OutOfMemoryError, summarise

_CHECK = re.compile(r"Name:'check_\d+ (invalid_input|model_failed): (.*?)' Status Message:", re.DOTALL)
_NODE = re.compile(r".*while running (\w+) node\. Name:'(.*?)' Status Message: (.*)", re.DOTALL)
_CHECK_NAME = re.compile(r"check_\d+ (invalid_input|model_failed): ")
# CUDA's sticky errors, as cudaGetErrorString words them, and what its libraries report after one.
_LOST = re.compile(
    r"device-side assert triggered|an illegal (?:memory access|instruction) was encountered|misaligned address"
    r"|unspecified launch failure|hardware stack error|invalid program counter|uncorrectable ECC error"
    r"|the launch timed out|not supported on global/shared address space|CU(?:BLAS|DNN)_STATUS_EXECUTION_FAILED"
)
_NO_KERNEL = re.compile(r"no kernel image is available|cudaErrorNoKernelImageForDevice")
_NO_MEMORY = re.compile(
    r"Failed to allocate memory|bad_alloc|can't allocate memory|Available memory of \d+ is smaller than requested"
)
_NO_GPU_MEMORY = re.compile(r"CUDA[\w :]{0,20} out of memory|CU(?:BLAS|DNN)_STATUS_\w*ALLOC(?:ATION)?_FAILED")
_CUDA_LOCATION = re.compile(r" ; GPU=-?\d+ ; hostname=.*", re.DOTALL)


class CheckFailedError(GraphferryError):
    """The graph refused its input on purpose."""


def check_name(unique: str, code: Code, message: str) -> str:
    return f"{unique} {code.value}: {message}"


def is_check(node_name: str) -> bool:
    return bool(_CHECK_NAME.match(node_name))


def device_failure(error: Exception, device: str) -> GraphferryError | None:
    """For any backend: the error for lack of memory, or for a GPU that is lost or unsupported. Otherwise None."""
    text = str(error)
    if device != "cpu" and (lost := _LOST.search(text)):
        return DeviceLostError(f"The model made {device} fail: {lost[0]}.")
    if device != "cpu" and _NO_KERNEL.search(text):
        return GraphferryError(
            Code.DEVICE_UNAVAILABLE,
            f"The installed runtime has no kernels for the kind of GPU that {device} is. "
            "Install a build for its compute capability, or leave it out with --device.",
        )
    if device != "cpu" and (_NO_GPU_MEMORY.search(text) or _NO_MEMORY.search(text)):
        return OutOfMemoryError(
            f"The model ran out of memory on {device} with this input. Send a smaller one, or raise --gpu-memory-mb."
        )
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return OutOfMemoryError(
            "The model ran out of memory on this input. Send a smaller one, or raise --process-memory-mb."
        )
    return None


def short_message(message: str) -> str:
    """Shortens a message from ONNX Runtime, and drops the host name that its CUDA errors include."""
    return summarise(RuntimeError(_CUDA_LOCATION.sub("", message)))


def explain(error: Exception, device: str = "cpu") -> GraphferryError:
    """Translates an error that ONNX Runtime raised during a run."""
    text = str(error)
    if check := _CHECK.search(text):
        return CheckFailedError(Code(check[1]), f"The model refused this input: {check[2].rstrip('.')}.")
    if failure := device_failure(error, device):
        return failure
    where = ""
    if node := _NODE.match(text):
        where, text = f" at the {node[1]} node {node[2]!r}", node[3]
    return GraphferryError(
        Code.MODEL_FAILED,
        f"The model failed{where}: {short_message(text)}. Check the input's sizes and values against the model.",
    )
