"""Greedy decoding with a paged KV cache, where one ropekit call a layer rotates q and k and stores k and v.

    python examples/paged_decoder.py ["A question" ...]    # needs transformers, and downloads the model

The questions are decoded as one batch in float32, and the tokens are checked against transformers' own.
"""

import argparse
import sys

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import ropekit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Name the planets of the solar system, from the Sun outwards."]
PAGE_SIZE = 16


class Decoder:
    """A Llama model's weights, and a pool of pages that all sequences share."""

    def __init__(self, model, pages):
        self.model, self.rope = model, ropekit.Rope.from_config(model.config)
        q_heads, kv_heads = model.config.num_attention_heads, model.config.num_key_value_heads
        self.heads = [q_heads, kv_heads, kv_heads]
        attentions = [layer.self_attn for layer in model.model.layers]
        self.qkv_weights = [torch.cat([a.q_proj.weight, a.k_proj.weight, a.v_proj.weight]) for a in attentions]
        self.caches = torch.zeros(len(attentions), 2, pages, PAGE_SIZE, kv_heads, self.rope.head_dim)
        self.free_pages = list(range(pages))
        self.slots = {}  # for each sequence, where its tokens lie in the caches

    def reserve(self, sequence, count):
        """Give a sequence slots for more tokens, and return those tokens' positions."""
        slots = self.slots.setdefault(sequence, [])
        for _ in range(count):
            slots.append(slots[-1] + 1 if len(slots) % PAGE_SIZE else self.free_pages.pop() * PAGE_SIZE)
        return torch.arange(len(slots) - count, len(slots))

    def step(self, inputs):
        """From each sequence's new tokens to its next one. All run as one flat batch, with no padding."""
        counts = [len(tokens) for tokens in inputs]
        positions = torch.cat([self.reserve(sequence, count) for sequence, count in enumerate(counts)])
        contexts = [torch.tensor(self.slots[sequence]) for sequence in range(len(inputs))]
        slots = torch.cat([context[-count:] for context, count in zip(contexts, counts, strict=True)])

        body = self.model.model
        x = body.embed_tokens(torch.tensor([token for tokens in inputs for token in tokens]))
        for layer, qkv_weight, (k_cache, v_cache) in zip(body.layers, self.qkv_weights, self.caches, strict=True):
            qkv = F.linear(layer.input_layernorm(x), qkv_weight)
            q, k, v = qkv.view(len(x), -1, self.rope.head_dim).split(self.heads, dim=1)
            store = ropekit.Store(k_cache=k_cache, v=v, v_cache=v_cache, slots=slots, keep_k=False)
            self.rope(q, k, positions, inplace=True, store=store)

            attended = [attend(*each, k_cache, v_cache) for each in zip(q.split(counts), contexts, strict=True)]
            x = x + layer.self_attn.o_proj(torch.cat(attended))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        last = torch.tensor(counts).cumsum(0) - 1
        return self.model.lm_head(body.norm(x[last])).argmax(-1).tolist()


def attend(q, slots, k_cache, v_cache):
    """Causal attention of one sequence's last tokens. A server would use a paged kernel, and not gather."""
    k, v = (cache.flatten(0, 1)[slots].transpose(0, 1) for cache in (k_cache, v_cache))
    mask = torch.ones(len(q), len(slots), dtype=torch.bool).tril(len(slots) - len(q))
    return F.scaled_dot_product_attention(q.transpose(0, 1), k, v, mask, enable_gqa=True).transpose(0, 1).flatten(1)


def generate(model, prompts, limit):
    """Each prompt's new tokens, up to and with the one that ends it."""
    decoder = Decoder(model, pages=sum((len(prompt) + limit) // PAGE_SIZE + 1 for prompt in prompts))
    end, answers, inputs = model.config.eos_token_id, [[] for _ in prompts], prompts
    while len(answers[0]) < limit and not all(end in answer for answer in answers):
        inputs = [[token] for token in decoder.step(inputs)]
        answers = [answer + new for answer, new in zip(answers, inputs, strict=True)]
    return [answer[: answer.index(end) + 1] if end in answer else answer for answer in answers]


@torch.no_grad()
def main(questions, limit):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    with device:
        answers = generate(model, prompts, limit)

    for question, prompt, answer in zip(questions, prompts, answers, strict=True):
        print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
        ids = torch.tensor([prompt], device=device)
        theirs = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, do_sample=False)
        if answer != (expected := theirs[0, len(prompt) :].tolist()):
            sys.exit(f"transformers generates other tokens: {tokenizer.decode(expected)}")
    print(f"All {sum(map(len, answers))} tokens equal transformers', on {device}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--tokens", type=int, default=40, help="the longest answer")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    main(arguments.questions, arguments.tokens)
