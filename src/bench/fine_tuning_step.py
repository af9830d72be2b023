"""Prints the median time of a step under Accelerate or TRL, with our adapter or with DDP.

The model is a Llama of 4 layers and 19M parameters. A micro-batch has 4 samples of 64 tokens.
"""

import importlib
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from framework_step import STEPS, per_rank, report_median_step

BATCH_SIZE, TOKENS, VOCABULARY = 4, 64, 8192


def make_model() -> Any:
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=4, **sizes)
    return transformers.LlamaForCausalLM(config)


def under_accelerate(micro_batches: int, is_stock: bool, tick: Callable[[], None]) -> None:
    accelerator = importlib.import_module(
        "accelerate" if is_stock else "distinit.accelerate"
    ).Accelerator(
        gradient_accumulation_steps=per_rank(micro_batches) if is_stock else micro_batches,
        cpu=not torch.cuda.is_available(),
    )
    model = make_model()
    rows = torch.randint(VOCABULARY, (STEPS * micro_batches * BATCH_SIZE, TOKENS))
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(rows, BATCH_SIZE)
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch, labels=batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                tick()
            optimizer.step()
            optimizer.zero_grad()


def under_trl(kind: str, micro_batches: int, is_stock: bool, tick: Callable[[], None]) -> None:
    """Under GRPO, a micro-batch has as many completions as a prompt's group."""
    library = importlib.import_module("trl" if is_stock else "distinit.trl")
    import datasets
    import tokenizers
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    def text(length: int) -> str:
        return "".join(f" {word}" for word in torch.randint(1, VOCABULARY, (length,)).tolist())

    words = tokenizers.models.WordLevel({str(word): word for word in range(VOCABULARY)}, "0")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    parts: dict[str, Any] = {"model": make_model()}
    settings, lengths = {}, {"text": TOKENS}
    if kind == "DPO":
        parts["ref_model"] = make_model()
        lengths = dict.fromkeys(("prompt", "chosen", "rejected"), TOKENS // 4)
    elif kind == "GRPO":
        parts["reward_funcs"] = lambda completions, **_: [len(item) for item in completions]
        settings = {"num_generations": BATCH_SIZE, "max_completion_length": TOKENS // 2}
        lengths = {"prompt": TOKENS // 2}
    count = STEPS * micro_batches * BATCH_SIZE
    rows = [{column: text(length) for column, length in lengths.items()} for _ in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        args = getattr(library, f"{kind}Config")(
            folder,
            per_device_train_batch_size=BATCH_SIZE,
            gradient_accumulation_steps=per_rank(micro_batches) if is_stock else micro_batches,
            max_steps=STEPS,
            save_strategy="no",
            ddp_find_unused_parameters=False,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            disable_tqdm=True,
            **settings,
        )
        getattr(library, f"{kind}Trainer")(
            args=args,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=core, eos_token="0"
            ),
            callbacks=[Clock()],
            **parts,
        ).train()


if __name__ == "__main__":
    trainers = {kind.lower(): partial(under_trl, kind) for kind in ("SFT", "DPO", "GRPO")}
    report_median_step({"accelerate": under_accelerate, **trainers}, __doc__)
