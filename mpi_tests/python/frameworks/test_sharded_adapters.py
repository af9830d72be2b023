"""Trainer and Lightning on a model that FSDP2 has sharded."""

import json

import pytest


def train_with_both(folder, name, resumed_name, variants):
    """Trains into `folder/name`, and once more from a checkpoint in `folder/resumed_name`."""
    import lightning
    import torch
    import transformers
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import DataLoader

    import distinit.lightning
    import distinit.transformers

    distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(23, (21, 6))]
    # The second step of an epoch is short, and the evaluation has 4 batches.
    training, held_out = samples[:14], samples[14:]
    sizes = {"vocab_size": 23, "n_positions": 9, "n_embd": 10, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0)

    def make():
        transformers.set_seed(0)
        return transformers.GPT2LMHeadModel(config)

    def with_lora():
        import peft

        return peft.get_peft_model(make(), peft.LoraConfig(r=2, fan_in_fan_out=True))

    def sharded_on_meta_device():
        with torch.device("meta"):
            model = make()
        for layer in (*model.transformer.h, model):
            fully_shard(layer)
        model.to_empty(device="cpu").init_weights()
        return model

    class Generating(distinit.transformers.Trainer):
        def prediction_step(self, model, inputs, *arguments, **options):
            loss, _, _ = super().prediction_step(model, inputs, *arguments, **options)
            length = 4 + inputs["labels"][0, 0].item() % 4
            text = model.generate(inputs["input_ids"][:, :2], max_length=length)
            return loss + text.sum(), None, None

    def under_trainer(variant, resumes):
        options = {
            "": {},
            "unsharded": {"fsdp": None, "optim": "adamw_torch"},
            "bfloat16": {"bf16": True, "fsdp_config": {"activation_checkpointing": True}},
            "LoRA": {"fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}},
            "meta": {"fsdp": None, "activation_checkpointing": True},
            "own optimizer": {"load_best_model_at_end": True, "greater_is_better": True},
            "generating": {"fsdp_config": {"reshard_after_forward": False}},
        }[variant]
        arguments = transformers.TrainingArguments(
            f"{folder}/{name}/trainer{variant}{'-resumed' * resumes}",
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            learning_rate=0.01,
            max_grad_norm=0.01,
            max_steps=4,
            save_steps=1 if variant == "own optimizer" else 3,
            logging_steps=1,
            eval_strategy="steps",
            use_cpu=True,
            disable_tqdm=True,
            **{"fsdp": True} | options,
        )
        model = {"LoRA": with_lora, "meta": sharded_on_meta_device}.get(variant, make)()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        # This variant's model comes from `model_init`.
        models = {"model_init": make} if variant == "unsharded" else {"model": model}
        trainer = (Generating if variant == "generating" else distinit.transformers.Trainer)(
            **models,
            args=arguments,
            train_dataset=training,
            eval_dataset=held_out,
            optimizers=(optimizer if variant == "own optimizer" else None, None),
            micro_batches=5,
        )
        trainer.train(resumes and f"{folder}/{resumed_name}/trainer{variant}/checkpoint-3")
        trainer.save_model()
        keys = "loss", "grad_norm", "eval_loss"
        logged = [entry[key] for key in keys for entry in trainer.state.log_history if key in entry]
        return distinit.fingerprint(trainer.model.state_dict()), logged

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make()

        def configure_model(self):
            for layer in (*self.net.transformer.h, self.net):
                fully_shard(layer, mesh=self.device_mesh)

        def training_step(self, batch):
            return self.net(**batch).loss

        def validation_step(self, batch):
            self.log("loss", self.net(**batch).loss, batch_size=len(batch["labels"]))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    def under_lightning(resumes):
        output = f"{folder}/{name}/lightning{'-resumed' * resumes}"
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            output, "{step}", every_n_train_steps=3, save_last=True
        )
        trainer = lightning.Trainer(
            strategy=distinit.lightning.Strategy(5, sharded=True),
            max_epochs=2,
            gradient_clip_val=0.01,
            callbacks=[saving],
            logger=False,
            enable_progress_bar=False,
        )
        path = f"{folder}/{resumed_name}/lightning/step=3.ckpt" if resumes else None
        loaders = DataLoader(training, 2, shuffle=True), DataLoader(held_out, 2)
        trainer.fit(model := Module(), *loaders, ckpt_path=path)
        trainer.save_checkpoint(f"{output}/weights.ckpt", weights_only=True)
        return distinit.fingerprint(model.state_dict()), trainer.callback_metrics["loss"].item()

    results = {
        f"Trainer {variant}".strip(): [under_trainer(variant, False), under_trainer(variant, True)]
        for variant in variants
    }
    results["Lightning"] = [under_lightning(False), under_lightning(True)]
    reopened = transformers.GPT2LMHeadModel.from_pretrained(f"{folder}/{name}/trainer")
    saved = torch.load(f"{folder}/{name}/lightning/weights.ckpt")["state_dict"]
    results["reopened"] = [distinit.fingerprint(state) for state in (reopened.state_dict(), saved)]
    return results


def misuse_lightning():
    import lightning
    import torch
    from torch.distributed.fsdp import fully_shard

    import distinit.lightning

    class Module(lightning.LightningModule):
        def __init__(self, make_head):
            super().__init__()
            self.body = torch.nn.Linear(3, 3).requires_grad_(False)
            self.body.weight.fill_(0.5)
            with torch.device("meta"):
                self.head = make_head()

        def configure_model(self):
            for layer in (self.body, self.head):
                fully_shard(layer, mesh=self.device_mesh)

        def training_step(self, batch):
            return self.head(self.body(batch)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters())

    def without_reset():
        layer = torch.nn.Linear(3, 3)
        layer.register_buffer("mask", torch.ones(3, dtype=torch.bool), persistent=False)
        return layer

    def fit(make_head=lambda: torch.nn.Linear(3, 3), sharded=True, **options):
        strategy = distinit.lightning.Strategy(2, sharded=sharded)
        trainer = lightning.Trainer(strategy=strategy, max_steps=1, barebones=True, **options)
        model = Module(make_head)
        if not sharded:
            model.configure_model = lambda: None
            fully_shard(model.body)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 3)))
        return model.body.weight.full_tensor().unique().tolist()

    return {
        "a head on the meta device": fit,
        "not filled": lambda: fit(without_reset),
        "not announced": lambda: fit(sharded=False),
        "averaged": lambda: fit(callbacks=lightning.pytorch.callbacks.WeightAveraging()),
    }


@pytest.mark.slow
def test_lightning_fills_only_what_is_on_the_meta_device_and_refuses_the_rest(job):
    for results in job(2, misuse_lightning, tries_cases=True).results:
        assert results["a head on the meta device"] == [0.5]
        assert "'head.mask' has no values" in results["not filled"]
        assert "pass sharded=True" in results["not announced"]
        assert "WeightAveraging with sharded=True is not supported" in results["averaged"]


def overwrite_and_damage():
    """Each run has the same output folder."""
    from pathlib import Path

    import torch
    import transformers

    import distinit.transformers

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    class Damaging(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            file = Path("out/checkpoint-1/pytorch_model_fsdp_0/__0_0.distcp")
            file.write_bytes(file.read_bytes() + b"!")

    def train(rate=0.1, callbacks=None, **options):
        arguments = transformers.TrainingArguments(
            "out",
            max_steps=1,
            eval_strategy="steps",
            eval_steps=1,
            save_steps=1,
            load_best_model_at_end=True,
            use_cpu=True,
            **options,
        )
        torch.manual_seed(0)
        model, samples = Model(2, 1), [{"x": torch.ones(2), "labels": torch.ones(1)}]
        trainer = distinit.transformers.Trainer(
            model,
            arguments,
            train_dataset=samples,
            eval_dataset=samples,
            callbacks=callbacks,
            optimizer_cls_and_kwargs=(torch.optim.SGD, {"params": [model.weight], "lr": rate}),
        )
        trainer.train()
        names = [entry.name for entry in Path("out/checkpoint-1").iterdir()]
        return (
            distinit.fingerprint(model.state_dict()),
            "optimizer_0" in names,
            "optimizer.pt" in names,
        )

    return {
        "unsharded": train,
        "sharded": lambda: train(fsdp=True),
        "another rate": lambda: train(0.2, fsdp=True),
        "unsharded again": train,
        "damaged": lambda: train(fsdp=True, callbacks=[Damaging()]),
    }


@pytest.mark.slow
def test_trainer_loads_neither_an_earlier_runs_shards_nor_damaged_ones(job):
    [results] = job(1, overwrite_and_damage, tries_cases=True).results
    weights = results["unsharded"][0]
    assert results["unsharded"] == results["unsharded again"] == [weights, False, True]
    assert results["sharded"] == [weights, True, False]
    assert results["another rate"][0] != weights
    assert "has changed since it was saved" in results["damaged"]


def require_same(job, folder, first, second, variants):
    """The second layout resumes from the checkpoints of the first."""
    expected, *others = job(first, train_with_both, str(folder), "1", "1", variants).results
    others += job(second, train_with_both, str(folder), "2", "1", variants).results
    assert others == [expected] * len(others)
    assert expected.pop("reopened") == [expected["Trainer"][0][0], expected["Lightning"][0][0]]
    for unbroken, resumed in expected.values():
        assert resumed == unbroken
    return {name: unbroken for name, (unbroken, _) in expected.items()}


def test_the_bits_are_the_same_on_other_ranks_and_after_a_resume_there(job, tmp_path):
    results = require_same(job, tmp_path, 1, 2, [""])
    assert results["Trainer"][0] != results["Lightning"][0]
    state = json.loads((tmp_path / "2/trainer/checkpoint-3/distinit_state.json").read_text())
    assert state["manifest"]["sharding"].startswith("3 units of FSDP2")
    assert "optimizer_0/__1_0.distcp" in state["files"]


@pytest.mark.slow
def test_what_users_of_sharding_need_works_too(job, tmp_path):
    variants = ["", "unsharded", "bfloat16", "LoRA", "meta", "own optimizer", "generating"]
    results = require_same(job, tmp_path, "2+1", 4, variants)
    weights, logged = results["Trainer"]
    assert logged == pytest.approx(results.pop("Trainer unsharded")[1], rel=1e-4)
    assert results.pop("Trainer generating")[0] == weights
    assert len({weights for weights, _ in results.values()}) == len(results)
