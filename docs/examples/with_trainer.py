"""Fine-tunes a pretrained language model on a text file. Only the import of Trainer is ours."""

import argparse
from pathlib import Path

import transformers

from distinit.transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="UTF-8, with one sample a line")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", default="fine-tuned")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--resume", metavar="CHECKPOINT")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
lines = filter(str.strip, options.text.read_text(encoding="utf-8-sig").splitlines())
samples = [tokenizer(line, truncation=True, max_length=64) for line in lines]
held_out = len(samples) // 10 + 1

trainer = Trainer(
    model=transformers.AutoModelForCausalLM.from_pretrained(options.model),
    args=transformers.TrainingArguments(
        options.output,
        per_device_train_batch_size=2,
        max_steps=options.steps,
        save_steps=0.5,
        logging_steps=1,
    ),
    train_dataset=samples[held_out:],
    eval_dataset=samples[:held_out],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    micro_batches=6,
)
trainer.train(options.resume)
trainer.evaluate()
trainer.save_model()
