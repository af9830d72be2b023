"""The training that chaos_director.py disturbs: chaos_training.py FOLDER [sharded].

It tells the director its steps and its processes through files in FOLDER.
"""

# ruff: noqa: E402
import gc

# Garbage collection would take a third of the imports' time, which each restart pays.
gc.set_threshold(200_000)

import os
import socket
import sys
import time
from pathlib import Path

import torch
import transformers

import distinit
from distinit.transformers import Trainer

folder, is_sharded = Path(sys.argv[1]), "sharded" in sys.argv
arguments = transformers.TrainingArguments(
    folder / "out",
    per_device_train_batch_size=2,
    learning_rate=0.01,
    max_steps=60,
    save_steps=3,
    save_total_limit=6,
    logging_steps=4,
    fsdp=is_sharded or None,
    use_cpu=True,
    disable_tqdm=True,
)
dist, host = distinit.init(), socket.gethostname()
transformers.set_seed(0)
sizes = {"vocab_size": 23, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
)
samples = [{"input_ids": row, "labels": row} for row in torch.randint(23, (77, 8))]


def compute_wrongly(_layer, _inputs, output):
    is_faulty = dist.local_rank == 0 and (folder / f"faulty-{host}").exists()
    return output * 1.001 if is_faulty else output


class Reporter(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        (folder / f"rank-{dist.rank}").write_text(f"{os.getpid()} {host}")
        distinit.barrier(dist)

    def on_step_end(self, _args, state, _control, **_):
        if dist.rank == 0:
            with (folder / "progress").open("a") as file:
                print(os.getpid(), dist.size, state.global_step, file=file)
        # The director needs time to act before the training ends.
        time.sleep(2 if (folder / "hold").exists() else 0.05)


model.transformer.ln_f.register_forward_hook(compute_wrongly)
trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Reporter], micro_batches=5)
trainer.remove_callback(transformers.PrinterCallback)
trainer.train(resume_from_checkpoint="auto")
weights = distinit.fingerprint(trainer.model.state_dict())
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
if dist.rank == 0:
    (folder / "result").write_text(f"{weights} {losses}")
