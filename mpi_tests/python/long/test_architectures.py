"""Tiny models of many architectures save on one rank, and resume on two."""

import pytest

ARCHITECTURES = [
    *("bert", "gpt2", "llama", "gemma3_text", "gpt_neox", "mamba", "t5", "bart"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v3", "gpt_oss"),
    *("vit", "resnet", "swin", "convnext", "whisper", "wav2vec2", "hubert"),
    *("mixtral, pretrained", "mixtral, in shards", "mixtral, with LoRA"),
]


def train_each(names, root):
    import functools

    import peft
    import torch
    import transformers

    import distinit
    from distinit.transformers import Trainer

    dist = distinit.init(seed=1, deterministic=True, seed_derivation="shared")
    draw = torch.Generator().manual_seed(1)
    tokens = torch.randint(4, 32, (24, 6), generator=draw)
    texts = [{"input_ids": row, "labels": row} for row in tokens]
    images = [
        {"pixel_values": torch.randn(3, 16, 16, generator=draw), "labels": row[0] % 2}
        for row in tokens
    ]
    sounds = [{"input_values": torch.randn(400, generator=draw), "labels": row} for row in tokens]
    spectra = [
        {"input_features": torch.randn(4, 20, generator=draw), "labels": row} for row in tokens
    ]

    encoder = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    special = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    decoder = encoder | special | {"num_key_value_heads": 2, "head_dim": 8}
    experts = decoder | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
    both = special | {"d_model": 16, "decoder_start_token_id": 1}
    for side in ("encoder", "decoder"):
        both |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    speech = encoder | special
    speech |= {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (4, 4)}
    speech |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    deepseek = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    deepseek |= {"kv_lora_rank": 4, "q_lora_rank": 4, "v_head_dim": 4}
    deepseek |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 4}
    stages = {"hidden_sizes": [4, 8], "depths": [1, 1]}
    swin = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
    models = {
        "bert": ("MaskedLM", texts, encoder | special),
        "gpt2": ("CausalLM", texts, special | {"n_embd": 16, "n_layer": 1, "n_head": 2}),
        "llama": ("CausalLM", texts, decoder),
        "gemma3_text": ("CausalLM", texts, decoder),
        "gpt_neox": ("CausalLM", texts, encoder | special),
        "mamba": ("CausalLM", texts, special | {"hidden_size": 16, "num_hidden_layers": 1}),
        "t5": ("Seq2SeqLM", texts, both | {"d_ff": 16, "d_kv": 8, "num_layers": 1}),
        "bart": ("Seq2SeqLM", texts, both),
        "mixtral": ("CausalLM", texts, decoder | {"num_local_experts": 12}),
        "qwen2_moe": ("CausalLM", texts, experts | {"shared_expert_intermediate_size": 8}),
        "qwen3_moe": ("CausalLM", texts, experts | {"num_experts": 4}),
        "olmoe": ("CausalLM", texts, experts | {"num_experts": 4}),
        "deepseek_v3": ("CausalLM", texts, experts | deepseek),
        "gpt_oss": ("CausalLM", texts, experts | {"num_local_experts": 4}),
        "vit": ("ImageClassification", images, encoder | {"image_size": 16, "patch_size": 8}),
        "resnet": ("ImageClassification", images, stages | {"embedding_size": 4}),
        "swin": ("ImageClassification", images, swin | {"image_size": 16}),
        "convnext": ("ImageClassification", images, stages | {"num_stages": 2}),
        "whisper": (
            "SpeechSeq2Seq",
            spectra,
            both | {"num_mel_bins": 4, "max_source_positions": 10},
        ),
        "wav2vec2": ("CTC", sounds, speech),
        "hubert": ("CTC", sounds, speech),
    }

    def train(name, resume=None, steps=4):
        architecture, _, variant = name.partition(", ")
        head, samples, sizes = models[architecture]
        transformers.set_seed(0)
        auto = getattr(transformers, f"AutoModelFor{head}")
        model = auto.from_config(transformers.AutoConfig.for_model(architecture, **sizes))
        if variant == "pretrained":
            distinit.on_rank_zero(dist, lambda: model.save_pretrained(f"{root}/base"))
            model = auto.from_pretrained(f"{root}/base")
        elif variant == "in shards":
            model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=20_000)
        elif variant == "with LoRA":
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], r=2))
        arguments = transformers.TrainingArguments(
            f"{root}/{name} {dist.size} {steps}",
            per_device_train_batch_size=2,
            learning_rate=0.01,
            max_steps=steps,
            save_steps=2,
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        Trainer(model, arguments, train_dataset=samples, micro_batches=3).train(resume)
        return distinit.fingerprint(model.state_dict())

    def case(name):
        if dist.size == 1:
            return train(name), train(name, steps=3)
        return train(name, f"{root}/{name} 1 4/checkpoint-2")

    return {name: functools.partial(case, name) for name in names}


@pytest.fixture(scope="module")
def results(job, tmp_path_factory):
    root = str(tmp_path_factory.mktemp("runs"))
    return [
        job(ranks, train_each, ARCHITECTURES, root, tries_cases=True).results[0] for ranks in (1, 2)
    ]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(results, name):
    alone, resumed = (outcomes[name] for outcomes in results)
    assert isinstance(alone, list), alone
    unbroken, a_step_shorter = alone
    assert resumed == unbroken != a_step_shorter
