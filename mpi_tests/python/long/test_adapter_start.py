"""How the adapters start distinit and `torch.distributed`."""

import pytest

LIMIT = {"timeout": 300}


def wait_for_slow_preprocessing(adapter, timeout, delay):
    import datetime
    import time

    import torch

    if adapter == "Trainer":
        import transformers

        import distinit.transformers

        arguments = transformers.TrainingArguments(ddp_timeout=timeout)
        with arguments.main_process_first():
            time.sleep(delay * (arguments.process_index == 0))
    else:
        import distinit.lightning

        strategy = distinit.lightning.Strategy(2, timeout=datetime.timedelta(seconds=timeout))
        time.sleep(delay * strategy.is_global_zero)
        torch.distributed.barrier()
    return torch.distributed.get_backend()


@pytest.mark.parametrize("adapter", ["Trainer", "Lightning"])
def test_a_timeout_that_is_longer_than_the_option_holds(job, adapter):
    variables = {"DISTINIT_COLLECTIVE_TIMEOUT": 6}
    outcome = job(2, wait_for_slow_preprocessing, adapter, 7200, 12, variables=variables, **LIMIT)
    assert outcome.results == ["distinit"] * 2


@pytest.mark.parametrize("adapter", ["Trainer", "Lightning"])
def test_at_a_short_timeout_the_late_rank_is_named(job, adapter):
    outcome = job(2, wait_for_slow_preprocessing, adapter, 8, 100, status=None, **LIMIT)
    [error] = [line for line in outcome.err.splitlines() if "timed out" in line][:1]
    assert "for rank 0" in error and "script.py:" in error
    assert "in wait_for_slow_preprocessing" in outcome.err


def ask_for_bf16():
    """The GPUs that were visible whenever Transformers asked PyTorch about CUDA."""
    import contextlib
    import os

    import torch
    import transformers

    import distinit.transformers  # noqa: F401

    seen, stock = [], torch.cuda.is_available
    torch.cuda.is_available = lambda: seen.append(os.environ.get("CUDA_VISIBLE_DEVICES")) or stock()
    # It refuses bf16, since PyTorch cannot use the mock GPUs.
    with contextlib.suppress(ValueError):
        transformers.TrainingArguments(bf16=True)
    return seen


def test_a_rank_has_its_own_gpu_before_bf16_starts_cuda(job, four_gpus):
    first, second = job(2, ask_for_bf16, variables=four_gpus, **LIMIT).results
    assert first and None not in first + second
    assert first[0] != second[0]
