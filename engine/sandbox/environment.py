"""The environment variables that a converter or worker inherits. Any other might be a secret."""

from __future__ import annotations

import re
from collections.abc import Mapping

_WANTED = re.compile(
    r"HOME|PATH|TMPDIR|TZ|LANG|(DY)?LD_LIBRARY_PATH|LD_PRELOAD|GLIBC_TUNABLES|NVIDIA_(TF32_OVERRIDE|VISIBLE_DEVICES)"
    r"|PYTHON(PATH|HOME|USERBASE|NOUSERSITE|HASHSEED|UTF8|DONTWRITEBYTECODE|FAULTHANDLER|WARNINGS)"
    r"|(LC|MALLOC|OMP|GOMP|KMP|MKL|DNNL|ONEDNN|ATEN|PYTORCH|ORT|CUDA|CUDNN|CUBLAS)_\w+"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL")


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in environment.items() if _WANTED.fullmatch(name) and not _SECRET.search(name)}
    # NumPy would start a thread for each core as it loads, with buffers that count against the memory limit.
    return kept | {"OPENBLAS_NUM_THREADS": "1"}
