"""The pretrained distilgpt2, which this downloads, sharded in all three ways."""

import pytest


def fine_tune(name, folder, is_first):
    """The first job saves after its first step. Every other one resumes from there too."""
    from pathlib import Path

    import lightning
    import torch
    import torch.distributed.checkpoint as storage
    import transformers
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import DataLoader

    import distinit.lightning
    import distinit.transformers

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    distinit.torch.init_process_group(dist)
    micro_batches = 5
    text = Path("/usr/share/common-licenses/GPL-3").read_text()[4000:6000]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    # Two steps, the second of which is short.
    samples = [{"input_ids": row, "labels": row} for row in tokens[: 8 * 16].view(8, 16)]

    def load(dropout=0.1):
        rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
        return transformers.AutoModelForCausalLM.from_pretrained(name, **rates).train()

    def shard(model, mesh_name="data"):
        mesh = init_device_mesh("cpu", (dist.size,), mesh_dim_names=(mesh_name,))
        for unit in (*model.transformer.h, model):
            fully_shard(unit, mesh=mesh)
        return model

    def under_trainer(resumes=False, fsdp=True, dropout=0.1):
        arguments = transformers.TrainingArguments(
            f"{folder}/trainer",
            per_device_train_batch_size=1,
            num_train_epochs=1,
            logging_steps=1,
            save_strategy="no",
            fsdp=fsdp,
            fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"} if fsdp else None,
            use_cpu=True,
        )

        class Saving(transformers.TrainerCallback):
            def on_step_end(self, _args, state, control, **_):
                control.should_save = is_first and dropout > 0 and state.global_step == 1

        trainer = distinit.transformers.Trainer(
            load(dropout),
            arguments,
            train_dataset=samples,
            callbacks=[Saving()],
            micro_batches=micro_batches,
        )
        trainer.train(resumes)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return distinit.fingerprint(trainer.model.state_dict()), losses

    def in_own_loop(resumes=False):
        model = shard(load())
        optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
        steps = distinit.torch.StepLoader(dist, DataLoader(samples, shuffle=True), micro_batches)
        gradients = distinit.torch.GradientSum(dist, model, micro_batches)

        def state():
            return dict(
                zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True),
                steps=steps,
            )

        if resumes:
            storage.load(saved := state(), checkpoint_id=f"{folder}/loop")
            set_state_dict(
                model,
                optimizer,
                model_state_dict=saved["model"],
                optim_state_dict=saved["optimizer"],
            )
        for step in steps:
            for batch in gradients.micro_batches(step, stream=""):
                (model(**batch).loss / step.size).backward()
            distinit.torch.clip_grad_norm_(dist, model.parameters(), 1.0)
            optimizer.step()
            if is_first and step.number == 0:
                storage.save(state(), checkpoint_id=f"{folder}/loop")
        return distinit.fingerprint(model.state_dict())

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.net = shard(load())

        def training_step(self, batch):
            return self.net(**batch).loss

        def on_train_batch_end(self, *_):
            if is_first and self.global_step == 1:
                self.trainer.save_checkpoint(f"{folder}/lightning")

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-5)

    def under_lightning(resumes=False):
        strategy = distinit.lightning.Strategy(micro_batches, sharded=True)
        trainer = lightning.Trainer(
            strategy=strategy, max_epochs=1, gradient_clip_val=1.0, barebones=True
        )
        path = f"{folder}/lightning" if resumes else None
        trainer.fit(module := Module(), DataLoader(samples, shuffle=True), ckpt_path=path)
        return distinit.fingerprint(module.state_dict())

    def with_stock_fsdp():
        """One step of 4 micro-batches, without dropout."""
        model = shard(load(0), "stock")
        for sample in samples[dist.rank : 4 : dist.size]:
            (
                model(**{key: row[None] for key, row in sample.items()}).loss * dist.size / 4
            ).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return distinit.fingerprint(model.state_dict())

    ways = under_trainer, in_own_loop, under_lightning
    results = {"unbroken": [way() for way in ways]}
    if is_first:
        results["without dropout"] = [
            under_trainer(fsdp=fsdp, dropout=0)[1] for fsdp in (True, None)
        ]
    else:
        results["resumed"] = [way(resumes=True) for way in ways]
    if dist.size in (1, 2):
        results["stock"] = with_stock_fsdp()
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="module")
def on_two_ranks(job, distilgpt2, folder):
    return job(2, fine_tune, distilgpt2, folder, True).results[0]


def test_without_dropout_the_losses_follow_those_of_the_unsharded_model(on_two_ranks):
    sharded, unsharded = on_two_ranks["without dropout"]
    assert sharded == pytest.approx(unsharded, rel=1e-5)
    assert on_two_ranks["unbroken"][0][1] != pytest.approx(unsharded, rel=1e-3)


@pytest.mark.parametrize("layout", [1, 3, 4, "2+1"])
def test_each_way_has_one_fingerprint_and_stock_fsdp2_does_not(
    job, distilgpt2, folder, on_two_ranks, layout
):
    for results in job(layout, fine_tune, distilgpt2, folder, False).results:
        assert results["unbroken"] == results["resumed"] == on_two_ranks["unbroken"]
        if layout == 1:
            assert results["stock"] != on_two_ranks["stock"]
