"""TRL's trainers, on a tiny model."""

import pytest

QUICK = ["SFT", "DPO", "GRPO over two steps"]
OTHERS = [
    "SFT LoRA packed",
    "SFT stream",
    "SFT sharded",
    "SFT LoRA sharded",
    "DPO LoRA",
    "DPO precomputed",
    "DPO precomputed sharded",
    "DPO synced",
    "DPO sharded",
    "DPO LoRA sharded",
    "GRPO",
    "GRPO twice in a step",
    "GRPO stream",
    "GRPO LoRA with KL",
    "GRPO with KL sharded",
    "GRPO LoRA with KL sharded",
    "GRPO with a reward model",
]


def train(folder, name, resumed_name, variants, is_stock=False):
    """Trains into `folder/name`, and once more from a checkpoint in `folder/resumed_name`."""
    import random

    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    import distinit.trl

    words = ["<pad>", "<eos>", "<unk>", *(f"w{index}" for index in range(13))]
    vocabulary = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", padding_side="left"
    )
    datasets.disable_progress_bars()

    def make(seed, is_random, kind=transformers.LlamaForCausalLM):
        transformers.set_seed(seed)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        options = {"attention_dropout": 0.1 * is_random, "pad_token_id": 0, "eos_token_id": 1}
        options |= {"vocab_size": 16, "num_hidden_layers": 1, "num_labels": 1}
        return kind(transformers.LlamaConfig(**sizes, **options))

    def rows(kind, count):
        columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}
        draws = random.Random(count)

        def text():
            return " " + " ".join(draws.choices(words[3:], k=draws.randint(2, 6)))

        samples = [{column: text() for column in columns[kind]} for _ in range(count)]
        return datasets.Dataset.from_list(samples)

    def noisy_reward(completions, log_metric, log_extra, **_):
        log_metric("characters", len("".join(completions)))
        log_extra("lengths", [len(text) for text in completions])
        return [text.count("w1") + random.random() for text in completions]

    def plain_reward(completions, **_):
        return [float(text.count("w1")) for text in completions]

    def with_fixed_completions(base):
        class Fixed(base):
            def _generate_single_turn(self, prompts, _images, group_size):
                ends = ([3 + row % group_size, 1] for row in range(len(prompts)))
                return [ids[:2] + end for ids, end in zip(prompts, ends, strict=True)], None, None

        return Fixed

    def with_own_metric(base):
        class Logging(base):
            def _calculate_rewards(self, *columns):
                rewards = super()._calculate_rewards(*columns)
                mode = "train" if self.model.training else "eval"
                self._metrics[mode]["best"].append(rewards.max().item())
                return rewards

        return Logging

    def run(variant, resumes):
        kind, is_random = variant.split()[0], "fixed" not in variant
        settings, parts = {"fsdp": True} if "sharded" in variant else {}, {}
        for word, options in {
            "GRPO": {"num_generations": 4, "max_completion_length": 4},
            "packed": {"packing": True, "packing_strategy": "wrapped", "max_length": 4},
            "precomputed": {"precompute_ref_log_probs": True},
            "synced": {"sync_ref_model": True, "ref_model_sync_steps": 1},
            "over two steps": {"num_iterations": 2},
            "twice in a step": {"steps_per_generation": 2, "scale_rewards": "batch"},
            "with KL": {"beta": 0.1},
            "fixed": {"shuffle_dataset": False} if kind != "DPO" else {},
        }.items():
            settings |= options if word in variant else {}
        model, data = make(0, is_random), rows(kind, 5 if kind == "GRPO" else 21)
        if "LoRA" in variant:
            parts["peft_config"] = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
        elif kind == "DPO":
            parts["ref_model"] = make(1, is_random)
        elif "with KL" in variant:
            # TRL loads the reference model from the policy's folder.
            distinit.on_rank_zero(distinit.init(), lambda: model.save_pretrained(f"{folder}/base"))
            model = f"{folder}/base"
        if kind == "GRPO":
            parts["reward_funcs"] = [noisy_reward if is_random else plain_reward]
        if "reward model" in variant:
            parts["reward_funcs"] += [make(2, False, transformers.LlamaForSequenceClassification)]
            parts["reward_processing_classes"] = [None, tokenizer]
        arguments = getattr(distinit.trl, f"{kind}Config")(
            f"{folder}/{name}/{variant}{' resumed' * resumes}",
            per_device_train_batch_size=2,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=4,
            train_sampling_strategy="random" if is_random else "sequential",
            learning_rate=0.01,
            # The checkpoint lies between two logs, and the run goes on into a second epoch.
            max_steps=5,
            save_steps=3,
            logging_steps=2,
            eval_strategy="steps",
            eval_steps=4,
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
            **settings,
        )
        trainer_class = getattr(trl if is_stock else distinit.trl, f"{kind}Trainer")
        if kind == "GRPO" and not is_random:
            trainer_class = with_fixed_completions(trainer_class)
        elif kind == "GRPO":
            trainer_class = with_own_metric(trainer_class)
        trainer = trainer_class(
            model=model,
            args=arguments,
            processing_class=tokenizer,
            train_dataset=data.to_iterable_dataset() if "stream" in variant else data,
            eval_dataset=rows(kind, 4 if kind == "GRPO" else 16 if not is_random else 14),
            **parts,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resumes and f"{folder}/{resumed_name}/{variant}/checkpoint-3")
        log = [
            {key: value for key, value in entry.items() if not ("time" in key or "second" in key)}
            for entry in trainer.state.log_history
        ]
        tables = getattr(trainer, "_logs", {"completion": [], "extra": {}})
        completions = [list(column) for column in (tables["completion"], *tables["extra"].values())]
        return distinit.fingerprint(trainer.model.state_dict()), log, completions

    passes = [False, True] if resumed_name else [False]
    return {variant: [run(variant, resumes) for resumes in passes] for variant in variants}


@pytest.mark.parametrize(
    ("variants", "layouts"),
    [
        (QUICK, [3]),
        pytest.param(QUICK, [2, "2+3"], marks=pytest.mark.slow),
        pytest.param(OTHERS, [2, 3], marks=pytest.mark.slow),
    ],
)
def test_weights_and_logs_are_the_same_on_any_layout_and_across_a_resume(
    job, tmp_path, variants, layouts
):
    [expected] = job(1, train, str(tmp_path), "1", "1", variants).results
    for variant, (whole, resumed) in expected.items():
        assert resumed == whole, variant
        assert len(whole[1]) >= 4
    assert len({whole[0] for whole, _ in expected.values()}) > len(variants) / 2
    for layout in layouts:
        for result in job(layout, train, str(tmp_path), f"on {layout}", "1", variants).results:
            for variant in variants:
                assert result[variant] == expected[variant], (layout, variant)


@pytest.mark.slow
def test_without_randomness_the_logs_follow_those_of_stock_trl(job, tmp_path):
    variants = ["SFT fixed", "DPO fixed", "GRPO fixed"]
    [stock] = job(1, train, str(tmp_path), "stock", None, variants, True).results
    ours = job(3, train, str(tmp_path), "ours", None, variants).results[0]
    for variant in variants:
        [[_, expected, _]], [[_, log, _]] = stock[variant], ours[variant]
        for entry, stock_entry in zip(log, expected, strict=True):
            # The fraction of the epoch counts steps here, and micro-batches in the stock Trainer.
            stock_entry["epoch"] = entry["epoch"]
            assert entry == pytest.approx(stock_entry, rel=1e-3, abs=1e-5), variant
        assert log[0]["grad_norm"] > 0.01


def try_what_is_refused():
    import datasets
    import tokenizers
    import transformers

    import distinit.trl

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="a")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=4, num_hidden_layers=1, **sizes)

    def make(settings=(), **parts):
        distinit.trl.GRPOTrainer(
            transformers.LlamaForCausalLM(config),
            lambda completions, **_: [0.0] * len(completions),
            distinit.trl.GRPOConfig("out", use_cpu=True, bf16=False, **dict(settings)),
            datasets.Dataset.from_dict({"prompt": ["a"]}),
            processing_class=tokenizer,
            **parts,
        )

    return {
        "": make,
        "KTOTrainer is not supported": lambda: distinit.trl.KTOTrainer,
        "use_vllm is not supported": lambda: make({"use_vllm": True}),
        "use_adaptive_entropy is not supported": lambda: make({"use_adaptive_entropy": True}),
        "GRPO with rollout_func is not supported": lambda: make(rollout_func=print),
        "as gradient_accumulation_steps": lambda: make(micro_batches=2),
    }


@pytest.mark.slow
def test_what_cannot_repeat_is_refused_by_name(job):
    [result] = job(1, try_what_is_refused, tries_cases=True).results
    assert result.pop("") is None
    for expected, message in result.items():
        assert expected in message
