"""One small model under Trainer and under Lightning. The long tests try their features."""

import itertools
import json

import pytest


def train_with_both():
    import lightning
    import torch
    import transformers

    import distinit

    distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    samples = [{"x": x, "labels": x.sum(0, True)} for x in torch.randn(22, 4)]

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            layers = torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
            self.net = torch.nn.Sequential(*layers)

        def forward(self, x, labels):
            return {"loss": (self.net(x) - labels).square().mean()}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def under_trainer(micro_batches):
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=2, save_strategy="no"
        )
        options = {"train_dataset": samples, "micro_batches": micro_batches}
        distinit.transformers.Trainer(model := Model(), arguments, **options).train()
        return model

    def under_lightning(micro_batches):
        strategy = distinit.lightning.Strategy(micro_batches)
        trainer = lightning.Trainer(strategy=strategy, max_epochs=2, barebones=True)
        trainer.fit(model := Model(), torch.utils.data.DataLoader(samples, 2, shuffle=True))
        return model

    ways = under_trainer, under_lightning
    return [distinit.fingerprint(way(count).state_dict()) for way in ways for count in (5, 3)]


@pytest.fixture(scope="module")
def on_one_rank(job, tmp_path_factory):
    """The models' fingerprints, and the job's trace."""
    folder = tmp_path_factory.mktemp("trace")
    [models] = job(1, train_with_both, variables={"DISTINIT_TRACE": folder}).results
    return models, (folder / "trace.jsonl").read_text()


@pytest.mark.slow
def test_the_model_does_not_follow_the_ranks(job, on_one_rank):
    assert job(2, train_with_both).results == [on_one_rank[0]] * 2


def test_the_model_follows_the_micro_batches_and_each_step_is_traced(on_one_rank):
    models, trace = on_one_rank
    assert len(set(models)) == 4

    # A trace counts steps from 1, so that checkpoint-N is the state after its step N.
    records = map(json.loads, trace.splitlines()[1:-1])
    steps = [step for step, _ in itertools.groupby(record["step"] for record in records)]
    assert steps == [step for count in (9, 12, 6, 8) for step in range(1, count + 1)]
