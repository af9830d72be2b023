"""Teaches a pretrained model to add: SFT with LoRA, then DPO, then GRPO. Only the import is ours.

Each stage starts from the model that the one before it has saved.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers

from distinit.trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--layers", type=int, default=30, help="how many of the model's to keep")
parser.add_argument("--output", type=Path, default=Path("tuned"))
parser.add_argument("--steps", type=int, default=20, help="of each stage")
parser.add_argument("--resume", type=Path, help="an earlier run's output, to resume halfway")
options = parser.parse_args()

draws = random.Random(0)
pairs = [(draws.randrange(50), draws.randrange(50)) for _ in range(512)]
problems = datasets.Dataset.from_list(
    [
        {
            "prompt": [{"role": "user", "content": f"What is {left} + {right}?"}],
            "chosen": [{"role": "assistant", "content": f"It is {left + right}."}],
            "rejected": [{"role": "assistant", "content": f"I think it is {left * right}."}],
            "answer": str(left + right),
        }
        for left, right in pairs
    ]
)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)


def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """It prefers right answers, and among those short ones."""
    texts = (messages[0]["content"] for messages in completions)
    return [(right in text) - len(text) / 100 for text, right in zip(texts, answer, strict=True)]


def settings(stage: str) -> dict[str, Any]:
    return {
        "output_dir": str(options.output / stage),
        "per_device_train_batch_size": 2,
        # This counts the micro-batches of all ranks together.
        "gradient_accumulation_steps": 6,
        "max_steps": options.steps,
        "save_steps": 0.5,
        "logging_steps": 1,
        "bf16": torch.cuda.is_available(),
    }


def train(trainer: Any, stage: str) -> Any:
    trainer.train(options.resume and f"{options.resume}/{stage}/checkpoint-{options.steps // 2}")
    trainer.save_state()
    model = trainer.model.merge_and_unload() if stage == "sft" else trainer.model
    if trainer.is_world_process_zero():
        model.save_pretrained(options.output / stage)
    trainer.accelerator.wait_for_everyone()
    return str(options.output / stage)


base = transformers.AutoModelForCausalLM.from_pretrained(
    options.model, num_hidden_layers=options.layers, dtype=torch.float32
)
examples = problems.select_columns(["prompt", "chosen"]).rename_column("chosen", "completion")
lora = peft.LoraConfig(r=8, lora_dropout=0.05, task_type="CAUSAL_LM")
sft = SFTConfig(**settings("sft"), learning_rate=1e-3)
common = {"processing_class": tokenizer}
saved = train(SFTTrainer(base, sft, train_dataset=examples, peft_config=lora, **common), "sft")

dpo = DPOConfig(**settings("dpo"))
saved = train(DPOTrainer(saved, args=dpo, train_dataset=problems, **common), "dpo")

grpo = GRPOConfig(**settings("grpo"), num_generations=4, max_completion_length=12)
train(GRPOTrainer(saved, reward, grpo, train_dataset=problems, **common), "grpo")
