"""A small server for DeepSeek-V3.2: continuous batching, chunked prefill and drafts. docs/guide.md explains it.

Transformers holds the weights and runs the norms and MLPs. Attention, the caches and the loop are here.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field

import torch
import transformers

import sparsemla as sm

LATENT, ROPE = 512, 64
PAGES, PAGE_SIZE = 8, 64
MAX_REQUESTS, CHUNK, MAX_DRAFTS = 3, 48, 3


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rotate_pairs(x, cos, sin):
    return rotate_halves(torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1), cos, sin)


class Attention:
    """One layer's attention, and its two pools of pages."""

    def __init__(self, module):
        self.module = module
        up = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
        self.w_uk, self.w_uv = up.split([module.qk_nope_head_dim, module.v_head_dim], dim=1)
        self.latent_pages = up.new_zeros(PAGES, PAGE_SIZE, LATENT + ROPE, dtype=torch.bfloat16)
        self.index_pages = up.new_zeros(PAGES, PAGE_SIZE, module.indexer.head_dim + 4, dtype=torch.uint8)

    def __call__(self, x, cos, sin, batch, page_table):
        m = self.module
        latent, k_rope = m.kv_a_proj_with_mqa(x).split([LATENT, ROPE], dim=-1)
        rows = torch.cat([m.kv_a_layernorm(latent), rotate_pairs(k_rope, cos, sin)], dim=-1)
        cache = sm.append(sm.PagedCache(self.latent_pages, "bf16", page_table), rows, batch)

        q_resid = m.q_a_layernorm(m.q_a_proj(x))
        chosen = self.select(x, q_resid, cos, sin, batch, page_table)

        q_nope, q_rope = m.q_b_proj(q_resid).unflatten(1, (m.num_heads, -1)).split([m.qk_nope_head_dim, ROPE], dim=-1)
        q_latent = torch.einsum("thd,hdl->thl", q_nope, self.w_uk)
        q = q_latent.bfloat16(), rotate_pairs(q_rope, cos[:, None], sin[:, None]).bfloat16()
        out, _ = sm.attention(q, sm.Keys(cache, chosen.indices, chosen.lengths), batch, scale=m.scaling)
        return m.o_proj(torch.einsum("thl,hdl->thd", out.to(x.dtype), self.w_uv).flatten(1))

    def select(self, x, q_resid, cos, sin, batch, page_table):
        m = self.module.indexer
        k = m.k_norm(m.wk(x))
        k[:, :ROPE] = rotate_halves(k[:, :ROPE], cos, sin)
        cache = sm.append(sm.PagedCache(self.index_pages, "index_fp8", page_table), k, batch)

        q = m.wq_b(q_resid).unflatten(1, (m.n_heads, -1))
        q[..., :ROPE] = rotate_halves(q[..., :ROPE], cos[:, None], sin[:, None])
        weights = m.weights_proj(x.to(m.weights_proj.weight.dtype)) * (m.n_heads * m.head_dim) ** -0.5
        return sm.select(*sm.quantize_index_queries(q, weights), cache, batch, k=m.index_topk)


@dataclass
class Request:
    tokens: list[int]  # The prompt, and then the output.
    final_length: int
    seed: int = 0
    cached: int = 0  # How many of the tokens are in the caches.
    pages: list[int] = field(default_factory=list)

    def pages_needed(self):
        return -(-self.final_length // PAGE_SIZE)

    def next_input(self, draft):
        known = self.tokens[self.cached : self.cached + CHUNK]
        if self.cached + len(known) < len(self.tokens):
            return known
        return known + draft(self.tokens)[: min(MAX_DRAFTS, self.final_length - len(self.tokens) - 1)]

    def accept(self, fed, sampled):
        known = min(len(fed), len(self.tokens) - self.cached)
        self.cached += known
        if self.cached < len(self.tokens):  # More of the prompt is to come.
            return
        for token, guess in itertools.zip_longest(sampled[known - 1 :], fed[known:]):
            self.tokens.append(token)
            if token != guess:
                break
            self.cached += 1


def prompt_lookup(tokens):
    """Guess that the last token is followed by what followed it the first time."""
    return tokens[tokens.index(tokens[-1]) + 1 :]


def step(model, attentions, requests, inputs, temperature):
    """Run each request's input through the model, and return for each the tokens sampled after its rows."""

    def tensor(values):
        return torch.tensor(values, device=model.device)

    counts = [len(fed) for fed in inputs]
    batch = sm.Batch(tensor([0, *itertools.accumulate(counts)]), tensor([request.cached for request in requests]))
    page_table = tensor([request.pages + [-1] * (PAGES - len(request.pages)) for request in requests])
    rows = [(t, r.cached + i, r.seed) for r, fed in zip(requests, inputs, strict=True) for i, t in enumerate(fed)]
    ids, positions, seeds = tensor(rows).unbind(1)

    x = model.model.embed_tokens(ids)
    cos, sin = (table[0, :, : ROPE // 2] for table in model.model.rotary_emb(x, positions[None]))
    for layer, attention in zip(model.model.layers, attentions, strict=True):
        x = x + attention(layer.input_layernorm(x), cos, sin, batch, page_table)
        x = x + layer.mlp(layer.post_attention_layernorm(x)[None])[0]
    logits = model.lm_head(model.model.norm(x))
    tokens, _ = sm.sample(logits, temperature=temperature, seed=seeds, offset=positions)
    return [part.tolist() for part in tokens.split(counts)]


@torch.no_grad()
def serve(model, requests, *, temperature=0.0, draft=prompt_lookup):
    """Extend each request's tokens to its final length."""
    attentions = [Attention(layer.self_attn) for layer in model.model.layers]
    waiting, running, free = deque(requests), [], list(range(PAGES))
    while waiting or running:
        while waiting and len(running) < MAX_REQUESTS and waiting[0].pages_needed() <= len(free):
            request = waiting.popleft()
            request.pages = [free.pop() for _ in range(request.pages_needed())]
            running.append(request)
        if not running:
            raise ValueError(f"a request needs {waiting[0].pages_needed()} pages, but there are {PAGES}")

        inputs = [request.next_input(draft) for request in running]
        outputs = step(model, attentions, running, inputs, temperature)
        for request, fed, sampled in zip(running, inputs, outputs, strict=True):
            request.accept(fed, sampled)
            if len(request.tokens) >= request.final_length:
                free += request.pages
        running = [request for request in running if len(request.tokens) < request.final_length]


def main():
    # A small random model stands in for AutoModelForCausalLM.from_pretrained(...).
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 100, "q_lora_rank": 64}
    config = transformers.DeepseekV32Config(num_attention_heads=4, num_key_value_heads=4, index_topk=32, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to("cuda" if torch.cuda.is_available() else "cpu")
    requests = [Request(torch.randint(100, (length,)).tolist(), length + 8) for length in (150, 20, 70, 5)]
    serve(model.eval(), requests)
    for request in requests:
        print(f"after {request.final_length - 8} tokens:", request.tokens[-8:])


if __name__ == "__main__":
    main()
