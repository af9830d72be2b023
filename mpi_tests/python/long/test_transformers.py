"""Against the real Trainer, with small models. Importing it is slow, so each job runs several."""

import json

import pytest


def run_all(folder, resumed, workers):
    """With `resumed`, the folder of another job, it also goes on from that one's checkpoints."""
    import random
    from pathlib import Path

    import peft
    import pytest
    import tokenizers
    import torch
    import transformers

    import distinit.transformers

    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(32)}, unk_token="w2")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", mask_token="w1"
    )
    draw = random.Random(0)
    texts = [{"input_ids": draw.choices(range(3, 32), k=draw.randint(4, 12))} for _ in range(34)]
    size = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}

    def gpt(dropout=0.1):
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        config = transformers.GPT2Config(**size, **rates, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config)

    def bert():
        return transformers.BertForMaskedLM(transformers.BertConfig(**size, intermediate_size=8))

    def lora():
        return peft.get_peft_model(
            gpt(), peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
        )

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(random.sample(texts[:23], 23))

    class Noisy(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad += 1e-3 * torch.randn_like(parameter)

    class Impatient(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, **_):
            model.transformer.ln_f.bias.data += torch.rand(())

        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    class Custom(distinit.transformers.Trainer):
        def get_eval_dataloader(self, dataset=None):
            share = torch.utils.data.DistributedSampler(
                self.eval_dataset, self.args.world_size, self.args.process_index, shuffle=False
            )
            options = {"sampler": share, "collate_fn": self.data_collator}
            return torch.utils.data.DataLoader(self.eval_dataset, 16, **options)

    def metrics(prediction):
        return {"rows": len(prediction.predictions), "sum": prediction.predictions.sum()}

    def trainer_of(name, make, kind=distinit.transformers.Trainer, *, own=None, **arguments):
        transformers.set_seed(0)
        arguments = {
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 3,
            "gradient_accumulation_steps": 5,
            "num_train_epochs": 2,
            "learning_rate": 0.01,
            "warmup_steps": 1,
            "logging_steps": 1,
            "eval_strategy": "epoch",
            "save_steps": 2,
            "include_num_input_tokens_seen": "all",
            "use_cpu": True,
            "disable_tqdm": True,
        } | arguments
        masks = {"mlm_probability": 0.5, "seed": 1} if make is bert else {"mlm": False}
        own = {
            "train_dataset": texts[:23],
            "eval_dataset": texts[23:],
            "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, **masks),
            "compute_metrics": metrics,
            "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
        } | (own or {})
        return kind(make(), transformers.TrainingArguments(f"{folder}/{name}", **arguments), **own)

    def outcome(trainer, checkpoint=None):
        trainer.train(checkpoint)
        # The stock Trainer's fraction of an epoch counts batches, and ours steps.
        left_out = ("time", "second", "train_loss", "epoch")
        history = [
            {key: value for key, value in entry.items() if not key.endswith(left_out)}
            for entry in trainer.state.log_history
        ]
        return [distinit.fingerprint(trainer.model.state_dict()), history]

    noisy = {"callbacks": [Noisy()]}
    runs = {
        "gpt": lambda name: trainer_of(
            name, gpt, own=noisy, load_best_model_at_end=True, eval_strategy="steps", eval_steps=2
        ),
        "bert": lambda name: trainer_of(name, bert, dataloader_num_workers=workers),
        "lora": lambda name: trainer_of(name, lora, bf16=True, activation_checkpointing=True),
        "stream": lambda name: trainer_of(
            name, gpt, own={"train_dataset": Stream()}, max_steps=7, eval_strategy="no"
        ),
        "custom": lambda name: trainer_of(
            name, gpt, Custom, own={"callbacks": [Impatient()]}, eval_strategy="no"
        ),
        "plain": lambda name: trainer_of(name, lambda: gpt(0)),
    }
    results = {name: outcome(make(name)) for name, make in runs.items()}
    dist = distinit.init()
    if resumed:
        for name, step in [("gpt", 2), ("bert", 4), ("lora", 2), ("stream", 4), ("custom", 2)]:
            again = outcome(runs[name]("again"), f"{resumed}/{name}/checkpoint-{step}")
            assert again == results[name], name
    else:
        stock = transformers.Trainer
        results["stock"] = outcome(trainer_of("stock", lambda: gpt(0), stock))
        opened = trainer_of("opened", lambda: gpt(0), stock)
        results["opened"] = outcome(opened, f"{folder}/plain/checkpoint-4")
        results["adopted"] = outcome(runs["plain"]("adopted"), f"{folder}/stock/checkpoint-4")
        results["seed"] = outcome(trainer_of("seed", bert, seed=1))

    trainer = runs["plain"]("predict")
    results["predictions"] = trainer.predict(texts).predictions.tolist()
    assert runs["custom"]("evaluate").evaluate()["eval_rows"] == 11
    assert trainer.is_world_process_zero() == (dist.rank == 0)
    assert (trainer.args.process_index, trainer.args.world_size) == (dist.rank, dist.size)
    assert trainer.accelerator.gather(torch.tensor([dist.rank])).tolist() == [*range(dist.size)]

    for arguments, message in [
        ({"fsdp": True, "fsdp_config": {"version": 1}}, "FSDP1 is not supported.*FSDP2"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size is not supported"),
        ({"optim": "lomo"}, "before the sum"),
        ({"own": {"micro_batches": 4}}, "micro_batches=4 contradicts"),
        ({"own": {"micro_batches": 0}}, "micro_batches cannot be 0"),
    ]:
        with pytest.raises(distinit.Error, match=message):
            trainer_of("refused", gpt, **arguments)
    trainer.compute_loss_func = lambda *_, **__: torch.distributed.barrier()
    with pytest.raises(distinit.Error, match="barrier was called inside a micro-batch"):
        trainer.evaluate()
    trainer.args.deepspeed = "config.json"
    with pytest.raises(distinit.Error, match="DeepSpeed is not supported"):
        trainer.train()
    assert not list(Path(folder).glob("*/*/rng_state_*"))
    return results


@pytest.fixture(scope="module")
def jobs(job, tmp_path_factory):
    first, second = tmp_path_factory.mktemp("alone"), tmp_path_factory.mktemp("shared")
    alone = job(1, run_all, str(first), None, 0, variables={"DISTINIT_TRACE": first})
    return alone, job("2+1", run_all, str(second), str(first), 2), first


@pytest.mark.parametrize(
    "name", ["gpt", "bert", "lora", "stream", "custom", "plain", "predictions"]
)
def test_weights_logs_and_metrics_are_the_same_on_any_layout(jobs, name):
    alone, shared, _ = jobs
    assert [results[name] for results in shared.results] == [alone.results[0][name]] * 3


def test_another_seed_gives_another_model_and_nothing_warns(jobs):
    alone, shared, _ = jobs
    assert alone.results[0]["seed"][0] != alone.results[0]["bert"][0]
    assert "DistinitWarning" not in alone.err + shared.err


@pytest.mark.parametrize("name", ["plain", "opened", "adopted"])
def test_without_dropout_the_logs_follow_the_stock_trainer_and_checkpoints_pass_between(jobs, name):
    [results] = jobs[0].results
    assert results[name][1] == [pytest.approx(entry, rel=1e-5) for entry in results["stock"][1]]
    assert [entry["eval_rows"] for entry in results[name][1] if "eval_rows" in entry] == [11, 11]


def test_a_trace_is_written(jobs):
    lines = [json.loads(line) for line in (jobs[2] / "trace.jsonl").read_text().splitlines()]
    kinds = {line["name"].partition("/")[0] for line in lines if line["type"] == "tensor"}
    assert kinds == {"batch", "loss", "gradients", "weights"}
