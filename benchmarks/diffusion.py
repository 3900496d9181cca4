"""A denoising step of FLUX, Qwen-Image and Wan, stock and patched: python benchmarks/diffusion.py --json FILE

    eager      also the error of each variant's step against the same model in float32
    compiled   with compile_repeated_blocks, against compiled stock

Three blocks at full width with random bfloat16 weights, for 1024 x 1024 pixels or 81 frames of 480p. `us` is the wall
time of a step, `peak_mib` what it allocates at most, and `error` its distance from the eager stock step.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import whole_models  # first, since it sets the environment
from whole_models import Case, Settings, checked, distance, random_model, twin

# isort: split
import torch
from diffusers import FluxTransformer2DModel, QwenImageTransformer2DModel, WanTransformer3DModel
from harness import Row

import ropekit
from ropekit.cli.timing import Clock, host_clock

EXACT = "patch, fuse_norm=False"
MODELS = ("FLUX", "Qwen-Image", "Wan")
# Qwen-Image's complex product is taken only with its norm.
CASES = [Case("eager", name, ("stock", "patch", *[EXACT] * (name != "Qwen-Image"))) for name in MODELS]
CASES += [Case("compiled", name, (variant,), True) for name in MODELS for variant in ("stock", "patch")]


def built(name: str, settings: Settings) -> tuple[Any, dict[str, Any]]:
    """The model, and a step's inputs. bfloat16 holds their times and coordinates exactly."""
    side, small = (4, {"num_attention_heads": 2}) if settings.tiny else (64, {})
    classes = {
        "FLUX": lambda: FluxTransformer2DModel(num_layers=1, num_single_layers=2, **small),
        "Qwen-Image": lambda: QwenImageTransformer2DModel(num_layers=3, **small),
        "Wan": lambda: WanTransformer3DModel(num_layers=3, ffn_dim=140 * side, **{"num_attention_heads": 12} | small),
    }
    model = random_model(classes[name], settings.device)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, dtype=torch.bfloat16, device=settings.device)

    inputs: dict[str, Any] = {"timestep": noise().fill_(500 if name == "Wan" else 0.5)}
    if name == "Wan":
        video = noise(16, 2, 4, 6) if settings.tiny else noise(16, 21, 60, 104)
        return model, inputs | {"hidden_states": video, "encoder_hidden_states": noise(8 * side, 4096)}
    inputs["hidden_states"] = noise(side * side, 64)
    if name == "Qwen-Image":
        return model, inputs | {"encoder_hidden_states": noise(2 * side, 3584), "img_shapes": [[(1, side, side)]]}
    grid = torch.cartesian_prod(*[torch.arange(float(size), device=settings.device) for size in (1, side, side)])
    inputs |= {"encoder_hidden_states": noise(8 * side, 4096), "pooled_projections": noise(768)}
    return model, inputs | {"img_ids": grid, "txt_ids": grid.new_zeros(8 * side, 3)}


@torch.no_grad()
def step(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    return model(**inputs, return_dict=False)[0]


def prepare(case: Case, settings: Settings) -> Iterator[tuple[Clock, Row]]:
    stock, inputs = built(case.model, settings)
    expected = step(stock, inputs)
    if case.part == "eager":
        wide = {key: x.float() if isinstance(x, torch.Tensor) else x for key, x in inputs.items()}
        exact = step(torch.nn.Module.float(copy.deepcopy(stock)), wide)
    for variant in case.variants:
        model, row = twin(stock), {}
        if variant != "stock":
            report = ropekit.patch(model, fuse_norm=variant != EXACT)
            assert report.patched and not report.skipped, report
            row = {"patched": len(report.patched), "fused": len(report.fused)}
        if case.part == "compiled":
            model.compile_repeated_blocks(backend=settings.backend, fullgraph=True)
            step(model, inputs)
        result = step(model, inputs)
        row |= checked(result, expected)
        if case.part == "eager":
            row |= {"error_against_float32": distance(result, exact), "same_bits": torch.equal(result, expected)}
        yield host_clock(lambda _, model=model: step(model, inputs), 1 if case.model == "Wan" else 4), row


if __name__ == "__main__":
    whole_models.run(prepare, CASES, whole_models.parser(__doc__).parse_args(), timing_share=0.2)
