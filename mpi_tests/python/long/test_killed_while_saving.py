"""A job is killed at 50 seeded moments of its saves, and resumes from whatever is left."""

import pytest


def kill_and_resume(framework, sharded, count):
    import gc
    import json
    import os
    import random
    import resource
    import signal
    import sys
    import traceback
    from pathlib import Path

    import lightning
    import torch
    import torch.distributed.checkpoint
    import transformers
    from torch.distributed.fsdp import fully_shard
    from transformers import GPT2Config, GPT2LMHeadModel

    import distinit
    import distinit.lightning
    import distinit.transformers

    # Only the first job would write those files, and it counts the operations.
    sys.dont_write_bytecode = True
    rows = torch.randint(16, (18, 5), generator=torch.Generator().manual_seed(1))
    samples = [{"input_ids": row, "labels": row} for row in rows]

    class Killer:
        """From step 2 on, it kills before a file operation, or when a file reaches a size."""

        def __init__(self, operation=None, size=None):
            self.operation, self.size, self.operations = operation, size, None

        def note_step(self, step):
            if step < 2 or self.operations is not None:
                return
            self.operations = 0
            sys.addaudithook(self.count)
            if self.size is not None:
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (self.size, self.size))

        def count(self, event, details):
            changes_files = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
            if changes_files or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
                if self.operations == self.operation:
                    signal.raise_signal(signal.SIGKILL)
                self.operations += 1

    def under_trainer(model, folder, killer, resumes):
        class Watch(transformers.TrainerCallback):
            def on_step_end(self, _args, state, _control, **_):
                killer.note_step(state.global_step)

            def on_epoch_end(self, _args, _state, control, **_):
                # This replaces the folder of the epoch's last step.
                control.should_save = True

        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            max_steps=5,
            save_steps=1,
            save_total_limit=1,
            fsdp=sharded or None,
        )
        trainer = distinit.transformers.Trainer(
            model, arguments, train_dataset=samples, callbacks=[Watch()], micro_batches=3
        )
        trainer.train(resumes)

    def under_lightning(model, folder, killer, resumes):
        class Module(lightning.LightningModule):
            def configure_model(self):
                if sharded:
                    fully_shard(self.model, mesh=self.device_mesh)

            def training_step(self, batch):
                return self.model(**batch).loss

            def on_train_batch_start(self, *_):
                killer.note_step(self.global_step + 1)

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        module = Module()
        module.model = model
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, every_n_train_steps=1, save_last=True, enable_version_counter=False
        )
        strategy = distinit.lightning.Strategy(3, sharded=sharded)
        trainer = lightning.Trainer(strategy=strategy, max_steps=5, logger=False, callbacks=[saver])
        loader = torch.utils.data.DataLoader(samples, 2, shuffle=True)
        trainer.fit(module, loader, ckpt_path=f"{folder}/last.ckpt" if resumes else None)

    def run(folder, killer, *, resumes=False, seed=0):
        """Each job is a child, which saves the time of the imports."""
        if (child := os.fork()) == 0:
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                transformers.set_seed(seed)
                config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2)
                model = GPT2LMHeadModel(config)
                ways = {"transformers": under_trainer, "lightning": under_lightning}
                ways[framework](model, folder, killer, resumes)
                result = distinit.fingerprint(model.state_dict()), killer.operations
                Path("result").write_text(json.dumps(result))
                distinit.finalize()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return json.loads(Path("result").read_text()) if status == 0 else (status, None)

    # A child's garbage collection would otherwise copy each page of the imported modules.
    gc.freeze()
    unbroken, operations = run("unbroken", Killer())
    largest = max(file.stat().st_size for file in Path("unbroken").rglob("*") if file.is_file())
    draw = random.Random(28)
    killers = [Killer(operation=at) for at in draw.sample(range(operations), min(operations, 35))]
    killers += [Killer(size=draw.randrange(largest * 9 // 10)) for _ in range(count - len(killers))]
    outcomes = [
        (run(f"run {number}", killer)[0], run(f"run {number}", Killer(), resumes=True)[0])
        for number, killer in enumerate(killers)
    ]
    return unbroken, run("another seed", Killer(), seed=1)[0], outcomes


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_each_resumed_run_ends_with_the_bits_of_an_unbroken_one(job, framework, sharded):
    variables = {"OMP_NUM_THREADS": 1}
    [(unbroken, another_seed, outcomes)] = job(
        None, kill_and_resume, framework, sharded, 50, variables=variables
    ).results
    assert another_seed != unbroken
    # SIGKILL and SIGXFSZ.
    assert {status for status, _ in outcomes} == {-9, -25}
    assert [resumed for _, resumed in outcomes] == [unbroken] * 50
