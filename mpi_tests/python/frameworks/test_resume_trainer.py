"""Trainer saves on one rank, and resumes on two as if it had never stopped."""

import pytest


def save_or_resume(root):
    import gc
    import json
    import os
    import random
    import shutil
    import signal
    from pathlib import Path

    import peft
    import torch
    import transformers
    from transformers.trainer_callback import ExportableState

    import distinit
    from distinit.transformers import Trainer

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    rows = torch.randint(16, (24, 5), generator=torch.Generator().manual_seed(1))
    samples = [{"input_ids": row, "labels": row} for row in rows]
    os.chdir(root)
    # The framework collects garbage at each start, which would walk all that was imported.
    gc.freeze()

    class Net(torch.nn.Module):
        """It has four kinds of state that are not in its `state_dict`."""

        def __init__(self):
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(16, 4), torch.nn.Linear(4, 16)
            self.norm = torch.nn.BatchNorm1d(5)
            self.register_buffer("queue", torch.zeros(3, 4), persistent=False)
            self.position, self.temperature = 0, 1.0
            self.length, self.table = 0, None

        def forward(self, input_ids, labels):
            if self.length < 4:
                self.length, self.table = 4, torch.arange(4.0)
            hidden = self.norm(self.embedding(input_ids)) + self.queue.sum(0) + self.table
            if self.training:
                self.queue[self.position] = hidden.detach().mean((0, 1)) / 8
                self.position = (self.position + 1) % 3
            logits = self.head(torch.dropout(hidden, 0.2, self.training)) / self.temperature
            return {"loss": torch.nn.functional.cross_entropy(logits.mT, labels)}

    def mixtral():
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_local_experts": 3}
        heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))

    def with_lora():
        model = peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["head"], r=2))
        # PEFT saves neither this parameter nor the running statistics.
        model.norm.weight.requires_grad_()
        return model

    class Schedule(transformers.TrainerCallback, ExportableState):
        def __init__(self):
            self.epochs, self.draws = 0, {}

        def state(self):
            return {"args": {}, "attributes": {"epochs": self.epochs, "draws": self.draws}}

        def on_epoch_begin(self, *_, model, optimizer, **__):
            optimizer.param_groups[0]["weight_decay"] += 0.1
            model.head.weight.data *= 0.9
            self.epochs += 1
            model.temperature *= 0.9

        def on_epoch_end(self, *_, model, **__):
            self.draws[self.epochs] = random.random()
            model.temperature += self.draws[1] / self.epochs
            model.embedding.requires_grad_(self.epochs % 2 == 0)

    class At(transformers.TrainerCallback):
        def __init__(self, step, action):
            self.step, self.action = step, action

        def on_step_end(self, _args, state, control, **_):
            if state.global_step == self.step:
                self.action(control)

    def train(name, resume=None, *, make=Net, callbacks=list, kind=Trainer, seed=0, **options):
        transformers.set_seed(seed)
        defaults = {"per_device_train_batch_size": 2, "learning_rate": 0.05, "save_steps": 1}
        arguments = transformers.TrainingArguments(
            name, disable_tqdm=True, prediction_loss_only=True, **defaults | options
        )
        data = {"train_dataset": samples[:18], "eval_dataset": samples[18:]}
        trainer = kind(make(), arguments, **data, callbacks=callbacks(), micro_batches=3)
        trainer.remove_callback(transformers.PrinterCallback)
        output = trainer.train(resume)
        logs = [
            {key: value for key, value in log.items() if not key.endswith(("runtime", "second"))}
            for log in trainer.state.log_history
        ]
        return {
            "weights": distinit.fingerprint(trainer.model.state_dict()),
            "step": output.global_step,
            "loss": output.training_loss,
            "logs": logs,
            "best": Path(trainer.state.best_model_checkpoint or "").name,
        }

    evaluated = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    # An epoch has three steps. Each run is resumed from the listed ones.
    runs = {
        "logs": ((1, 3, 4, 9), {"logging_steps": 2}),
        "epoch ends": (
            (2, 3, 6, 9),
            {
                "callbacks": lambda: [Schedule()],
                "logging_strategy": "epoch",
                "eval_strategy": "epoch",
                "eval_on_start": True,
            },
        ),
        "saved at epoch ends": (
            (3, 9),
            {"callbacks": lambda: [Schedule()], "save_strategy": "epoch"},
        ),
        "max_steps": ((4, 5), {"max_steps": 5, "logging_strategy": "epoch"}),
        "early stopping": (
            (2, 3, 4),
            {"callbacks": lambda: [transformers.EarlyStoppingCallback(3, 9.0)], **evaluated},
        ),
        "renamed weights": ((2,), {"make": mixtral, "max_steps": 4}),
        "LoRA": ((2,), {"make": with_lora, "max_steps": 4, "remove_unused_columns": False}),
    }

    def names_in(folder):
        return sorted(entry.name for entry in Path(folder).iterdir())

    class Age(transformers.TrainerCallback):
        def on_evaluate(self, _args, state, _control, metrics, **_):
            metrics["eval_age"] = state.global_step

    youngest_is_best = evaluated | {
        "metric_for_best_model": "age",
        "greater_is_better": False,
        "load_best_model_at_end": True,
        "callbacks": lambda: [Age()],
        "lr_scheduler_type": "constant",
    }

    def best_is_loaded():
        runs = [
            train(f"best of {n}", make=mixtral, max_steps=n, **youngest_is_best) for n in (1, 3)
        ]
        return [(run["best"], run["weights"]) for run in runs]

    def preempted():
        options = youngest_is_best | {"save_steps": 4}
        unbroken = train("not preempted", **options)
        options["callbacks"] = lambda: [Age(), At(1, lambda _: signal.raise_signal(signal.SIGUSR1))]
        try:
            train("preempted", **options)
        except SystemExit as stop:
            return stop.code, unbroken, names_in("preempted")

    def after_a_failed_save():
        def fail_in_the_save(_):
            stock, torch.save = torch.save, lambda *_: setattr(torch, "save", stock) or 1 / 0

        try:
            train("failed", callbacks=lambda: [At(3, fail_in_the_save)], logging_steps=2)
        except ZeroDivisionError:
            left = names_in("failed")
        # As the stock Trainer leaves one.
        shutil.copytree("failed/checkpoint-2", "failed/checkpoint-3", dirs_exist_ok=True)
        Path("failed/checkpoint-3/trainer_state.json").write_text('{"epoch')
        return left, train("failed", True, logging_steps=2)

    def stored_fingerprints():
        def make():
            model = Net()
            model.register_buffer("known", torch.arange(6.0).reshape(3, 2).T, persistent=False)
            return model

        train("known", make=make, max_steps=1, save_only_model=True)
        state = json.loads(Path("known/checkpoint-1/distinit_state.json").read_text())
        by_the_manual = [b"torch.float32 [2, 3]", torch.tensor([0.0, 2, 4, 1, 3, 5])]
        return state["fingerprints"]["known"], distinit.fingerprint(by_the_manual)

    def after_a_time_limit():
        stop = At(4, lambda control: setattr(control, "should_training_stop", True))
        train("limited", callbacks=lambda: [stop], logging_steps=2)
        return train("limited", True, logging_steps=2)["weights"]

    def edited(name, edit, source="logs/checkpoint-4", **options):
        if dist.rank == 0:
            edit(Path(shutil.copytree(source, f"{name} {dist.size}")))
        distinit.barrier(dist)
        return train("edited", f"{name} {dist.size}", **options)

    def flip_a_bit(file, offset):
        content = bytearray(file.read_bytes())
        content[offset] ^= 1
        file.write_bytes(content)

    def change_manifest(folder, **entries):
        state = json.loads((folder / "distinit_state.json").read_text())
        state["manifest"] |= entries
        (folder / "distinit_state.json").write_text(json.dumps(state))

    def with_two_threads():
        torch.set_num_threads(2)
        try:
            return train("refused", "logs/checkpoint-3")
        finally:
            torch.set_num_threads(1)

    class WithTeacher(transformers.Trainer):
        def __init__(self, model, teacher, args, **options):
            super().__init__(model, args, **options)
            self._dist = self._loop = self._calls = teacher

    class WithoutKeywords(transformers.Trainer):
        def __init__(self, model, args, train_dataset, eval_dataset, callbacks):
            super().__init__(model, args, None, train_dataset, eval_dataset, callbacks=callbacks)

    class SavesByItself(Trainer):
        def _save_checkpoint(self, _model, _trial):
            folder = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
            self.save_model(folder)
            if self.args.should_save:
                torch.save(self.optimizer.state_dict(), f"{folder}/optimizer.pt")
                torch.save(self.lr_scheduler.state_dict(), f"{folder}/scheduler.pt")
                self.state.save_to_json(f"{folder}/trainer_state.json")

    class SavesRounded(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            rounded = {name: value.half() for name, value in self.model.state_dict().items()}
            super()._save(output_dir, rounded)

    runs["saved by a subclass"] = (2,), {"kind": SavesByItself, "max_steps": 4}

    def steps_that_a_patch_saves():
        steps = []

        def patched(*arguments, **options):
            trainer = Trainer(*arguments, **options)
            trainer._save_checkpoint = lambda *_: steps.append(trainer.state.global_step)
            return trainer

        train("patched", kind=patched, max_steps=2)
        return steps

    def combined(*bases):
        kind = type("Combined", bases, {})
        teacher = ["a teacher"] if WithTeacher in bases else []
        return train(
            "combined",
            kind=lambda model, arguments, **options: kind(model, *teacher, arguments, **options),
            save_strategy="no",
        )["weights"]

    if dist.size == 1:
        cases = {
            name: lambda n=name, o=options: train(n, **o) for name, (_, options) in runs.items()
        }
        cases |= {
            "another seed": lambda: train("another seed", seed=1, save_strategy="no"),
            "only the model": lambda: train("only the model", max_steps=1, save_only_model=True),
            "rounded": lambda: train("rounded", kind=SavesRounded, max_steps=2, **youngest_is_best),
            "patched": steps_that_a_patch_saves,
            "failed save": after_a_failed_save,
            "stored fingerprints": stored_fingerprints,
        }
    else:
        cases = {
            name: lambda n=name, s=steps, o=options: [
                train(f"{n} from {step}", f"{n}/checkpoint-{step}", **o) for step in s
            ]
            for name, (steps, options) in runs.items()
        }
        cases |= {
            "signal": lambda: train("preempted", True, save_steps=4, **youngest_is_best),
            "best": best_is_loaded,
            "time limit": after_a_time_limit,
            "subclasses": lambda: [
                combined(*bases)
                for other in (WithTeacher, WithoutKeywords)
                for bases in ((Trainer, other), (other, Trainer))
            ],
            "threads": with_two_threads,
            "clipping": lambda: train("refused", "logs/checkpoint-3", max_grad_norm=0.5),
            "skipping": lambda: train("refused", "logs/checkpoint-4", ignore_data_skip=True),
            "no optimizer": lambda: train("refused", "only the model/checkpoint-1"),
            "base model": lambda: train("refused", "LoRA/checkpoint-2", seed=1, **runs["LoRA"][1]),
            "processor": lambda: edited("cpu", lambda at: change_manifest(at, cpu="Z80")),
            "newer": lambda: edited("newer", lambda at: change_manifest(at, version="2")),
            "weights": lambda: edited(
                "weights", lambda at: flip_a_bit(at / "model.safetensors", -1)
            ),
            "optimizer": lambda: edited(
                "optimizer", lambda at: flip_a_bit(at / "optimizer.pt", 3000)
            ),
        }
    if dist.size == 1:
        # It comes last, since a job that has had a signal stops at every later step.
        cases["preempted"] = preempted
    return cases


@pytest.fixture(scope="module")
def results(job, tmp_path_factory):
    root = str(tmp_path_factory.mktemp("runs"))
    [unbroken] = job(1, save_or_resume, root, tries_cases=True, timeout=600).results
    resumed, on_rank_one = job(2, save_or_resume, root, tries_cases=True, timeout=600).results
    assert on_rank_one.keys() == resumed.keys()
    return unbroken, resumed, on_rank_one


@pytest.mark.parametrize(
    "run",
    [
        "logs",
        "epoch ends",
        "saved at epoch ends",
        "max_steps",
        "early stopping",
        "renamed weights",
        "LoRA",
        "saved by a subclass",
    ],
)
def test_a_resumed_run_has_the_weights_and_logs_of_an_unbroken_one(results, run):
    unbroken, *ranks = results
    for resumed in ranks:
        assert isinstance(resumed[run], list), resumed[run]
        for result in resumed[run]:
            assert result == unbroken[run]


def test_the_runs_differ_where_they_should(results):
    unbroken = results[0]
    assert unbroken["another seed"]["weights"] != unbroken["logs"]["weights"]
    assert unbroken["epoch ends"]["weights"] != unbroken["logs"]["weights"]
    assert (unbroken["early stopping"]["step"], unbroken["logs"]["step"]) == (4, 9)


def test_the_best_model_is_loaded_although_its_tensors_were_renamed(results):
    after_one_step, after_three = results[1]["best"]
    assert after_three == after_one_step
    assert after_three[0] == "checkpoint-1"


def test_the_best_model_is_loaded_as_a_subclass_has_saved_it(results):
    assert results[0]["rounded"]["best"] == "checkpoint-1"


def test_a_save_method_that_is_set_on_one_trainer_is_called(results):
    assert results[0]["patched"] == [1, 2]


def test_a_signal_gives_status_75_and_its_checkpoint_never_becomes_the_best(results):
    status, unbroken, folders = results[0]["preempted"]
    assert (status, folders) == (75, ["checkpoint-1"])
    assert results[1]["signal"] == unbroken


def test_a_failed_save_leaves_nothing_and_a_torn_folder_is_passed_over(results):
    left, resumed = results[0]["failed save"]
    assert left == ["checkpoint-1", "checkpoint-2"]
    assert resumed == results[0]["logs"]


def test_a_run_goes_on_after_a_callback_without_state_has_stopped_it(results):
    assert results[1]["time limit"] == results[0]["logs"]["weights"]


def test_the_stored_fingerprint_of_a_tensor_never_changes(results):
    assert results[0]["stored fingerprints"] == ["26e976c7b366deb38ffb8e17185bed20"] * 2


def test_another_trainer_combines_with_ours_in_either_order(results):
    assert results[1]["subclasses"] == [results[0]["logs"]["weights"]] * 4


@pytest.mark.parametrize(
    ("case", "fact"),
    [
        ("threads", "intra_op_threads was '1' and is now '2'"),
        ("clipping", "max_grad_norm was '1.0' and is now '0.5'"),
        ("processor", "cpu was 'Z80'"),
        ("newer", "upgrade distinit"),
        ("skipping", "ignore_data_skip"),
        ("no optimizer", "save_only_model"),
        ("base model", "embedding.weight"),
        ("weights", "model.safetensors' has changed"),
        ("optimizer", "optimizer.pt' has changed"),
    ],
)
def test_a_resume_that_would_give_other_bits_is_refused_on_all_ranks(results, case, fact):
    for resumed in results[1:]:
        assert str(resumed[case]).startswith("Error: ") and fact in resumed[case], resumed[case]
