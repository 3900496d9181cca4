"""Configs and overrides far beyond real use are refused, in messages of a readable length."""

import json
import tracemalloc

import pytest

from ropekit import Rope
from ropekit.config import layer_types, read_config

LLAMA = {"model_type": "llama", "head_dim": 8}
HUGE = "x" * 10**6


def blocks(count):
    return {"rope_parameters": {f"t{i}": {} for i in range(count)}}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (blocks(33), "33 layer types, expected at most 32"),
        ({"rope_scaling": dict.fromkeys(map(str, range(65)), 1)}, "more than 64 keys"),
        (blocks(2) | {"layer_rope_theta": list(range(1, 130))}, "more than 256 kinds of layer"),
        (blocks(5) | {"head_dim": 2**16}, "head_dim adds up to more than 262144"),
    ],
)
def test_limits(keys, named):
    for read in (read_config, layer_types):
        with pytest.raises(ValueError, match=named):
            read(LLAMA | keys)


def test_a_config_at_the_limits_is_read():
    config = LLAMA | blocks(32) | {"head_dim": 1024, "num_attention_heads_per_layer": list(range(1, 9)) * 256}
    assert read_config(config).arguments["head_dim"] == 1024


def test_many_interleaved_sections_give_one_axis_a_pair():
    block = {"mrope_section": [10**9] * 5000, "mrope_interleaved": True}
    config = {"model_type": "qwen3_vl_text", "head_dim": 2**16, "rope_scaling": block}
    assert Rope.from_config(config).axes[4999:5002] == (4999, 0, 1)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": HUGE},
        {"model_type": HUGE},
        {f"rope_{HUGE}": 2},
        {"layer_types": [0] * 10**5},
        {"rope_scaling": {"type": HUGE}},
        {"rope_scaling": {"type": "linear", "factor": HUGE}},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_errors_are_short(keys):
    with pytest.raises(ValueError, match=r"\.\.\.") as caught:
        read_config(LLAMA | keys)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("place", ["top", "beside", "layer"])
def test_the_work_is_that_of_the_keys_plus_that_of_the_layers(place):
    def peak(keys, layers):
        notes = {f"note_{i}": i for i in range(keys)}
        config = LLAMA | {"num_attention_heads_per_layer": list(range(1, layers + 1))}
        config = {
            "top": config | notes,
            "beside": {"text_config": config} | notes,
            "layer": config | blocks(min(layers, 2)) | {"per_layer_config": {"0": notes}},
        }[place]
        tracemalloc.start()
        try:
            read_config(config)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1, 1)  # The table is loaded once.
    assert peak(2000, 100) < 1.5 * (peak(2000, 1) + peak(1, 100))


def test_json_given_as_a_path_is_not_echoed():
    with pytest.raises(ValueError, match=r"^config is a string of \d+ characters.*dict$"):
        read_config(json.dumps(LLAMA | {"notes": HUGE}))


@pytest.mark.parametrize("config", [LLAMA, {"model_type": "nanochat"}, {"_class_name": "WanTransformer3DModel"}])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("layer_type", [1]),
        ("layer_type", 0),
        ("head_dim", 10**9),
        ("head_dim", -2),
        ("rotary_dim", 10**9),
        ("base", "x"),
    ],
)
def test_a_bad_override_is_named(config, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        Rope.from_config(config, **{name: value})


def test_a_tensor_as_override_for_several_layers():
    inv_freq = Rope(8).inv_freq / 2
    assert Rope.from_config(LLAMA | blocks(2), inv_freq=inv_freq).inv_freq.equal(inv_freq)
