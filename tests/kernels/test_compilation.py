"""Every launch compiles, and fits, on each kind of GPU.

That needs no GPU, but a process without the interpreter, in which a launch only compiles.
"""

import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

SHARED_KIB = {"A100": (80, 163), "RTX 3090": (86, 99), "H100": (90, 227)}
MULTIPLYING = ("second_draw_kernel", "rows_kernel", "token_attention_kernel")


def compile_all(capability, shared_bytes):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from megaplug.kernels import (
        distillation_triton,
        head_loss_triton,
        kept_rows_triton,
        sampler_triton,
        tiles,
        token_attention_triton,
    )
    from megaplug.kernels.head_loss import LogitRule

    target, built = GPUTarget("cuda", capability, 32), []
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def only_compile(kernel, *args, warmup, **kwargs):
        result = run(kernel, *args, warmup=True, **kwargs)
        built.append([kernel.__name__, result.metadata.shared, "mma" in result.asm["ptx"]])

    triton.JITFunction.run = only_compile
    tiles.limits = lambda _: (100, shared_bytes)
    torch.Tensor.is_cuda = True
    torch.cuda.device_of = contextlib.nullcontext
    weight = torch.empty(50_257, 512, dtype=torch.bfloat16)
    for batch in (64, 1024):
        sampler_triton.launch(weight[:batch], weight, torch.rand(batch), 0.8, 0.05)
    labels, rule = torch.zeros(1024, dtype=torch.int64), LogitRule(2.0, 30.0)
    head_loss_triton.launch(weight[:1024], weight, weight[:, 0], labels, rule, 1e-4, True)
    logits, listed = torch.empty(8, 50_257), torch.zeros(9, dtype=torch.int32)
    distillation_triton.launch(logits, logits, labels[:8], 0.5, torch.bfloat16)
    for rows, gate in ((1, weight[:512]), (64, None), (1024, weight[:512])):
        kept = weight[0], listed if rows > 1 else None
        kept_rows_triton.launch_linear(weight[:rows], weight[:512], None, *kept, gate)
    cache = weight[:256].view(1, 4, 256, 128)
    token_attention_triton.launch(
        cache[:, :, :4], cache, cache, labels[:256].bool()[None], 1.0, None
    )
    return built


@pytest.mark.parametrize(("capability", "kib"), SHARED_KIB.values(), ids=SHARED_KIB)
def test_kernels_compile_and_fit(tmp_path, capability, kib):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, __file__, str(capability), str(kib * 1024)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout)
    assert len(built) == 2 * 6 + 4 + 5
    for name, shared_bytes, uses_tensor_cores in built:
        assert shared_bytes <= kib * 1024, name
        assert uses_tensor_cores == ("sweep" in name or name in MULTIPLYING), name


def test_an_older_gpu_is_told_once_that_it_gets_the_reference(monkeypatch, caplog):
    import torch

    from megaplug.kernels.support import serves

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert [serves(torch.device("cuda", 99)) for _ in range(2)] == [False, False]
    assert caplog.text.count("reference kernels") == 1


if __name__ == "__main__":
    print(json.dumps(compile_all(*map(int, sys.argv[1:]))))
