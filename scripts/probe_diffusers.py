"""Measure the rotation that a diffusers class applies for a config.

The whole model runs on a grid of tokens, with every linear layer replaced by a constant. So the queries that reach its
attention differ only by their rotation, and no weights are needed.
"""

import inspect
import re
from typing import Any
from unittest import mock

import diffusers
import torch
from diffusers.models import embeddings
from torch import Tensor, arange, nn, ones
from torch.nn import functional

from ropekit import Rope

FRAMES, HEIGHT, WIDTH, WORDS = 2, 3, 4, 5
TOKENS = FRAMES * HEIGHT * WIDTH
GRID = torch.cartesian_prod(arange(FRAMES), arange(HEIGHT), arange(WIDTH))
IMAGE = GRID[: HEIGHT * WIDTH, 1:]
TEXT_WIDTHS = ("joint_attention_dim", "cap_feat_dim", "context_in_dim", "text_embed_dim", "cross_attention_dim")

# What a class's defaults lack to make a model that runs, and rotates.
RUNNABLE: dict[str, dict[str, Any]] = {
    "ChronoEdit": {"rope_temporal_skip_len": FRAMES},  # The position of the second of two frames, plus one.
    "CogVideoX|ConsisID": {"use_rotary_positional_embeddings": True},
    "CogView4": {"rope_axes_dim": (HEIGHT, WIDTH)},  # The grid to which it stretches its positions.
    "EasyAnimate|HunyuanDiT": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "EasyAnimate": {"patch_size": 20},  # It stretches its positions to 60 by 90 pixels.
    "CosmosControl": {"model_channels": 4096},
    "HunyuanDiT": {"hidden_size": 1408, "transformer_num_layers": 4, "use_style_cond_and_image_meta_size": False},
    "HiDream": {"patch_size": 2, "axes_dims_rope": (64, 32, 32), "caption_channels": [8, 8], "llama_layers": [0, 0]},
    "LuminaNext": {"num_kv_heads": 8},
    "OmniGen": {"rope_scaling": {"short_factor": [1 + i / 9 for i in range(48)], "long_factor": [9] * 48}},
    "OmniGenT": {"pos_embed_max_size": WIDTH},
    "HunyuanVideoFramepack": {"has_clean_x_embedder": True, "has_image_proj": True},
    "KandinskyS2V": {"enable_framepack": False},
    "WanAnimateT": {"motion_encoder_size": 8, "motion_encoder_channel_sizes": {"4": 8, "8": 8}},
    "WanAnimate2": {"use_img_emb": False, "text_len": WORDS},
    "Cosmos(T|Control)": {"concat_padding_mask": False},
    "SanaWM": {"softmax_every_n": 1},
    "WanVACE": {"vace_layers": [0]},
}


def classes() -> dict[str, Any]:
    """The models that denoise: transformers, UNets and their ControlNets."""
    found = {name: getattr(diffusers.models, name) for name in sorted(diffusers.models.__all__) if name[0].isupper()}
    return {
        name: cls
        for name, cls in found.items()
        if re.search(r"\.(transformers|unets|controlnets)\.", cls.__module__) and "Multi" not in name
        if issubclass(cls, diffusers.ModelMixin)
    }


def defaults(name: str) -> dict[str, Any]:
    parameters = inspect.signature(getattr(diffusers, name).__init__).parameters
    return {key: parameter.default for key, parameter in parameters.items() if parameter.default is not parameter.empty}


def runnable(name: str) -> dict[str, Any]:
    """Keys for a model with one block of each kind."""
    own = defaults(name)
    keys = {key: 1 for key, value in own.items() if re.search("(layers|blocks|depth)$", key) and type(value) is int}
    for pattern, more in RUNNABLE.items():
        keys |= more if re.match(pattern, name) else {}
    return {key: value for key, value in keys.items() if key in own}


def measure(name: str, keys: dict[str, Any]) -> list[Tensor]:
    """The queries of each attention call, as `[heads, tokens, head_dim]`."""
    # Weights that are never written take no memory.
    with mock.patch.object(nn.Linear, "reset_parameters"), mock.patch.object(nn.Embedding, "reset_parameters"):
        model = getattr(diffusers, name)(**keys).eval()
    taken = inspect.signature(model.forward).parameters
    inputs = {key: value for key, value in _inputs(name, model).items() if key in taken}
    with torch.no_grad(), _Recorder() as recorder, _stand_ins(model, recorder):
        try:
            model(**inputs)
        except Exception:  # What follows the attention may need real weights, and is not measured.
            if not recorder.queries:
                raise
    return recorder.queries


def heads_if_agrees(name: str, rope: Rope, queries: list[Tensor]) -> int | None:
    """The number of heads, if `rope` turns some token into those that follow it, each by its place in the grid."""
    # The first token is rotated already, so it has the attention factor.
    cos, sin = (table / rope.attention_factor for table in rope.cos_sin(_positions(name, rope), torch.float64))
    pairs = arange(rope.rotary_dim // 2)
    a, b = (pairs, pairs + len(pairs)) if rope.pairing == "half" else (2 * pairs, 2 * pairs + 1)
    tolerance = 1e-2 if re.match("Kandinsky5|SanaWM", name) else 3e-6  # These round to bfloat16.
    for query in queries:
        if query.shape[-1] != rope.head_dim or query.shape[1] < len(cos):
            continue
        found = query[0].double().unfold(0, len(cos), 1).mT  # [first token, token, value]
        first = found[:, :1]
        expected = first.expand_as(found).clone()
        expected[..., a], expected[..., b] = (
            first[..., a] * cos - first[..., b] * sin,
            first[..., a] * sin + first[..., b] * cos,
        )
        if ((expected - found).abs().amax((1, 2)) < tolerance * first.abs().amax((1, 2))).any():
            return len(query)
    return None


def _positions(name: str, rope: Rope) -> Tensor:
    if rope.axes is None:
        return arange(HEIGHT * WIDTH)
    if name.startswith("Lumina2"):  # Only the text moves along axis 0.
        return torch.cat([functional.pad(arange(WORDS)[:, None], (0, 2)), functional.pad(IMAGE, (1, 0), value=WORDS)]).T
    if re.match("BriaFibo2|QwenImage21", name):  # A single frame.
        return functional.pad(IMAGE, (1, 0)).T
    if max(rope.axes) == 1:
        return (IMAGE.flip(1) if name.startswith("HunyuanDiT") else IMAGE).T
    return _ids(max(rope.axes) + 1).T


def _ids(axes: int) -> Tensor:
    return torch.cat([GRID, arange(TOKENS)[:, None] % 5], 1)[:, :axes]


def _inputs(name: str, model: Any) -> dict[str, Any]:
    """Inputs under every name that some class has for them."""
    config = model.config
    patch = config.get("patch_size") or 2
    patch_t, patch = (patch[0] if len(patch) == 3 else 1, patch[-1]) if isinstance(patch, list | tuple) else (1, patch)
    channels = config.get("in_channels") or config.get("in_visual_dim") or config.get("in_dim") or 4
    video = ones(1, channels, FRAMES * patch_t, HEIGHT * patch, WIDTH * patch)
    text = ones(1, WORDS, next(filter(None, map(config.get, TEXT_WIDTHS)), 8))
    image, tokens, mask = video[:, :, 0], ones(1, TOKENS, 8), ones(1, WORDS, dtype=torch.bool)
    head = config.get("attention_head_dim") or 0
    axes = len(config.get("axes_dims_rope") or GRID[0])
    text_ids, grid, whole = torch.zeros(WORDS, axes), [arange(FRAMES), arange(HEIGHT), arange(WIDTH)], (HEIGHT, WIDTH)

    inputs = {"hidden_states": video if "3D" in name else image, "timestep": ones(1), "timestep_r": None}
    inputs |= dict.fromkeys(["encoder_hidden_states", "encoder_hidden_states_2", "audio_hidden_states"], text)
    inputs |= dict.fromkeys(["encoder_attention_mask", "encoder_attention_mask_2", "encoder_mask"], mask)
    inputs |= dict.fromkeys(["original_size", "target_size", "crop_coords"], ones(1, 2))
    inputs |= {"pooled_projections": ones(1, 8), "visual_rope_pos": grid, "text_rope_pos": arange(WORDS)}
    inputs |= {"img_ids": _ids(axes).float(), "txt_ids": text_ids, "img_shapes": [[(FRAMES, HEIGHT, WIDTH)]]}
    if config.get("guidance_embeds"):
        inputs["guidance"] = ones(1)

    packed = {"token_tags": torch.zeros(WORDS + TOKENS).long(), "timestep_indices": torch.zeros(WORDS + TOKENS).long()}
    packed |= {"position_ids": torch.cat([text_ids[:, :3], GRID]), "text_indices": arange(WORDS)}
    frames_first, channels_last = video.transpose(1, 2), video.movedim(1, -1)
    own = {
        "Flux|Chroma|Bria(T|FiboT)|LongCat|Ovis|Qwen|Nucleus|Krea|MiniMaxH3|AceStep": lambda: {
            "hidden_states": tokens,
            "controlnet_cond": tokens,
            "text_encoder_layers": [text, text],
        },
        "AceStep": lambda: {"timestep_r": ones(1), "context_latents": ones(1, TOKENS, channels - 8)},
        "AnyFlow": lambda: {
            "hidden_states": frames_first,
            **dict.fromkeys(["timestep", "r_timestep"], ones(1, FRAMES)),
            "chunk_partition": [FRAMES],
        },
        "CogVideoX|ConsisID": lambda: {
            "hidden_states": frames_first,
            "image_rotary_emb": embeddings.get_3d_rotary_pos_embed(head, ((0, 0), whole), whole, FRAMES),
        },
        "Cosmos3": lambda: {
            **dict.fromkeys(["input_ids", "text_indexes"], arange(WORDS)),
            **dict.fromkeys(["vision_sequence_indexes", "vision_mse_loss_indexes"], WORDS + arange(TOKENS)),
            "position_ids": packed["position_ids"].T,
            "und_len": WORDS,
            "sequence_length": WORDS + TOKENS,
            "vision_tokens": [ones(1, config.latent_channel, *video.shape[2:])],
            "vision_token_shapes": [(FRAMES, HEIGHT, WIDTH)],
            "vision_timesteps": ones(TOKENS),
            "vision_noisy_frame_indexes": [arange(FRAMES)],
        },
        "CosmosControl": lambda: (
            dict.fromkeys(["controls_latents", "latents"], video)
            | {"condition_mask": video[:, :1], "padding_mask": image[:, :1]}
        ),
        "GlmImage": lambda: {"prior_token_id": torch.zeros(1, len(IMAGE)).long(), "prior_token_drop": mask[:, 0]},
        "Helios": lambda: {"indices_hidden_states": arange(FRAMES)[None]},
        "HiDream": lambda: {
            "hidden_states": tokens,
            "timesteps": ones(1),
            "encoder_hidden_states_t5": text,
            "encoder_hidden_states_llama3": text[None],
            "pooled_embeds": ones(1, 8),
            "img_ids": GRID[None].float(),
            "img_sizes": ones(1, 2).long(),
            "hidden_states_masks": ones(1, TOKENS),
        },
        "HunyuanDiT": lambda: {
            "controlnet_cond": image,
            "encoder_hidden_states": ones(1, config.text_len, config.cross_attention_dim),
            "encoder_hidden_states_t5": ones(1, config.text_len_t5, config.cross_attention_dim_t5),
            "text_embedding_mask": ones(1, config.text_len),
            "text_embedding_mask_t5": ones(1, config.text_len_t5),
            "image_rotary_emb": embeddings.get_2d_rotary_pos_embed(head, ((0, 0), whole), whole),
        },
        "HunyuanVideoFramepack": lambda: {
            **dict.fromkeys(["latents_clean", "latents_history_2x", "latents_history_4x"], video),
            **dict.fromkeys(["indices_latents", "indices_latents_clean"], arange(FRAMES)),
            **dict.fromkeys(["indices_latents_history_2x", "indices_latents_history_4x"], arange(FRAMES)),
            "image_embeds": text,
        },
        "HunyuanVideo15": lambda: {
            "image_embeds": ones(1, WORDS, config.image_embed_dim),
            "encoder_hidden_states_2": ones(1, WORDS, config.text_embed_2_dim),
        },
        "Ideogram": lambda: {
            "encoder_hidden_states": ones(1, TOKENS, config.llm_features_dim),
            "hidden_states": ones(1, TOKENS, channels),
            "position_ids": GRID[None],
            **dict.fromkeys(["segment_ids", "indicator"], 2 * ones(1, TOKENS).long()),
        },
        "JoyImageEditPlus": lambda: {
            "hidden_states": ones(1, TOKENS, channels, *config.patch_size),
            "shape_list": [[(FRAMES, HEIGHT, WIDTH)]],
        },
        "Kandinsky": lambda: {"hidden_states": channels_last},
        "KandinskyS2V": lambda: {
            "reference_hidden_states": channels_last,
            "memory_hidden_states": [channels_last] * 3,
            "reference_rope_pos": grid,
            "memory_rope_pos": [grid] * 3,
            "audio_rope_pos": arange(WORDS),
        },
        "Krea": lambda: packed | {"encoder_hidden_states": ones(1, WORDS, 1, config.text_hidden_dim)},
        "LuminaNext": lambda: {
            "image_rotary_emb": embeddings.get_2d_rotary_pos_embed_lumina(model.head_dim, WIDTH, WIDTH),
            "cross_attention_kwargs": {},
        },
        "MiniMaxH3": lambda: {
            **packed,
            **dict.fromkeys(["video_indices", "image_indices"], WORDS + arange(TOKENS)),
            "audio_hidden_states": text[:, :0],
            "audio_indices": arange(0),
            "pdd_step_index": 0,
        },
        "MiniMaxMusic": lambda: {
            "hidden_states": ones(1, channels, TOKENS),
            "encoder_hidden_states": ones(1, TOKENS, config.condition_dim),
        },
        "OmniGen": lambda: {
            "input_ids": None,
            "input_img_latents": [],
            "input_image_sizes": {},
            "attention_mask": None,
            "position_ids": arange(len(IMAGE) + 1)[None],
        },
        "QwenImage21": lambda: {"img_shapes": [[(1, 6, WIDTH)]], "img_mask": (arange(WORDS + 6) >= WORDS)[None]},
        "SanaWM": lambda: {"timestep": ones(1, 1, FRAMES), "encoder_hidden_states": text[None]},
        "StableAudio": lambda: {
            "hidden_states": ones(1, config.get("io_channels", channels), TOKENS),
            "global_hidden_states": ones(1, 8) if "3" in name else ones(1, 1, 8),
            "encoder_attention_mask": None,
        },
        "StableAudioDiT": lambda: {
            "rotary_embedding": embeddings.get_1d_rotary_pos_embed(
                head // 2, TOKENS + 1, use_real=True, repeat_interleave_real=False
            )
        },
        "WanAnimateT": lambda: {
            "pose_hidden_states": ones(1, config.latent_channels, FRAMES - 1, *video.shape[3:]),
            "face_pixel_values": ones(1, 3, 1, 8, 8),
        },
        "WanAnimate2": lambda: {
            "hidden_states": video[:, :1],
            "condition_latents": video[:, 1:],
            "kv_cache": mock.MagicMock(),
            "kv_cache_mode": "extract",
            "seq_len": TOKENS,
            "offset_grid_sizes": torch.tensor([[FRAMES, HEIGHT, WIDTH]]),
        },
        "WanVACE": lambda: {"control_hidden_states": ones(1, config.vace_in_channels, *video.shape[2:])},
        "ZImage": lambda: {"x": [video[0]], "t": ones(1), "cap_feats": [ones(WORDS, config.cap_feat_dim)]},
    }
    for pattern, more in own.items():
        inputs |= more() if re.match(pattern, name) else {}
    return inputs


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.queries: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear:
            width = len(args[1])
            return (1 + arange(width) * 0.618 % 1).repeat(*args[0].shape[:-1], 1)
        if function is functional.scaled_dot_product_attention:
            query = args[0] if args else kwargs["query"]
            self.queries.append(query[0])
            return query
        if function is torch.matmul and args[1].shape[-1] == TOKENS:  # Linear attention
            self.queries.append(args[1][0].mT)
        return function(*args, **kwargs)


def _stand_ins(model: Any, recorder: _Recorder) -> Any:
    """For flex attention, which is slow on a CPU and wants large blocks of tokens, and for torchvision."""

    def attend(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recorder.queries.append(query[0].transpose(0, 1))
        return query

    resize = mock.Mock(**{"functional.resize": lambda mask, *args, **kwargs: mask})
    names = {"dispatch_attention_fn": attend, "FRACTAL_BLOCK_SIZE": 1, "transforms": resize}
    names |= dict.fromkeys(["create_block_mask", "nabla_block_mask"], mock.Mock())
    return mock.patch.dict(vars(inspect.getmodule(model)), names)
