"""Tiny random models, saved under the names of the published ones that the manual's examples load."""

import pytest
import torch

CHAT = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
QWEN3 = {
    "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "vocab_size": 257, "eos_token_id": 256,
    "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 40960,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "rope_theta": 1e6,
}  # fmt: skip


def tokenizer(**options):
    """A token for each byte, and one that ends a text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    bytewise = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token=symbols[-1], pad_token=symbols[-1], **options)


def save_qwen3(folder):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(**QWEN3)
    transformers.Qwen3ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer(chat_template=CHAT).save_pretrained(folder)


def save_flux(folder):
    transformers, diffusers = pytest.importorskip("transformers"), pytest.importorskip("diffusers")
    clip = transformers.CLIPTextConfig(
        vocab_size=257, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1,
        bos_token_id=256, eos_token_id=256,
    )  # fmt: skip
    t5 = transformers.T5Config(vocab_size=257, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8), guidance_embeds=True,
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(block_out_channels=[4], latent_channels=1, norm_num_groups=1, shift_factor=0.0)
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=transformers.CLIPTextModel(clip),
        tokenizer=tokenizer(model_max_length=77),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=tokenizer(),
        transformer=transformer,
    )
    pipe.save_pretrained(folder)


SAVERS = {"Qwen/Qwen3-0.6B": save_qwen3, "black-forest-labs/FLUX.1-dev": save_flux}
