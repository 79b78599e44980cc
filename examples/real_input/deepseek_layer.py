"""Transformers' DeepSeek-V3.2 attention layer, and its tensors in the form that sparsemla takes."""

import torch
from transformers import DeepseekV32Config, DynamicCache
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

CHUNK = 256  # Transformers keeps a score for each query, index head and key, so long inputs go in pieces.
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


class DeepseekLayer:
    """The layer, with random projections, over one sequence of hidden states."""

    def __init__(self, hidden_states: torch.Tensor, heads: int, top_k: int) -> None:
        tokens, hidden_size = hidden_states.shape
        self.config = DeepseekV32Config(
            num_hidden_layers=1,
            hidden_size=hidden_size,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            index_topk=top_k,
            rope_parameters=dict(YARN),
            attn_implementation="eager",
        )
        self.module = deepseek.DeepseekV32Attention(self.config, layer_idx=0).eval()
        generator = torch.Generator().manual_seed(0)
        for projection in self.module.modules():
            if isinstance(projection, torch.nn.Linear):
                torch.nn.init.normal_(projection.weight, std=projection.in_features**-0.5, generator=generator)

        # A decoder layer normalises what it gives its attention.
        self.hidden = deepseek.DeepseekV32RMSNorm(hidden_size)(hidden_states.float())[None]
        self.cos, self.sin = deepseek.DeepseekV32RotaryEmbedding(self.config)(self.hidden, torch.arange(tokens)[None])
        # kv_b_proj turns a latent into each head's key and value. Absorbing it lets all heads share the latent.
        per_head = self.module.kv_b_proj.weight.unflatten(0, (heads, -1))
        self.key_up, self.value_up = per_head.split([self.config.qk_nope_head_dim, self.config.v_head_dim], dim=1)

    def run(self, queries: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return Transformers' output and selection for the last `queries` tokens."""
        selections = []
        hook = self.module.indexer.register_forward_hook(lambda module, inputs, indices: selections.append(indices))
        cache = DynamicCache(config=self.config)
        earlier, last = torch.arange(self.hidden.shape[1]).tensor_split([-queries])
        for positions in (*earlier.split(CHUNK), last):
            is_future = torch.arange(int(positions[-1]) + 1) > positions[:, None]
            mask = torch.where(is_future, torch.finfo(torch.float32).min, 0.0)[None, None]
            angles = self.cos[:, positions], self.sin[:, positions]
            output, _ = self.module(self.hidden[:, positions], angles, mask, cache)
        hook.remove()
        return output[0], selections[-1][0]

    def _rotate_latent(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the attention's rotary embedding to `[1, last tokens, heads, 64]`."""
        cos, sin = self.cos[:, -x.shape[1] :], self.sin[:, -x.shape[1] :]
        return deepseek.apply_rotary_pos_emb_interleave(x, x, cos, sin, unsqueeze_dim=2)[0]

    def _rotate_index(self, x: torch.Tensor) -> torch.Tensor:
        """Apply the indexer's, which takes the first channels and pairs them differently."""
        cos, sin = self.cos[:, -x.shape[1] :], self.sin[:, -x.shape[1] :]
        rope, rest = x.tensor_split([self.config.qk_rope_head_dim], dim=-1)
        return torch.cat([deepseek.apply_rotary_pos_emb(rope, rope, cos, sin, unsqueeze_dim=2)[0], rest], dim=-1)

    def tensors(self, queries: int) -> dict[str, torch.Tensor]:
        """Return the tensors of a layer file, each with a batch axis of 1."""
        config, module, indexer = self.config, self.module, self.module.indexer
        last = self.hidden[:, -queries:]
        low_rank_q = module.q_a_layernorm(module.q_a_proj(last))
        q = module.q_b_proj(low_rank_q).unflatten(-1, (config.num_attention_heads, -1))
        q_content, q_rope = q.tensor_split([config.qk_nope_head_dim], dim=-1)
        q_latent = torch.einsum("bthd,hdc->bthc", q_content, self.key_up)
        latent, k_rope = module.kv_a_proj_with_mqa(self.hidden).tensor_split([config.kv_lora_rank], dim=-1)
        index_q = indexer.wq_b(low_rank_q).unflatten(-1, (indexer.n_heads, -1))
        index_keys = indexer.k_norm(indexer.wk(self.hidden))
        return {
            "q": torch.cat([q_latent, self._rotate_latent(q_rope)], dim=-1),
            "kv": torch.cat([module.kv_a_layernorm(latent), self._rotate_latent(k_rope[:, :, None])[:, :, 0]], dim=-1),
            "index_q": self._rotate_index(index_q),
            "index_weights": indexer.weights_proj(last) * indexer.n_heads**-0.5 * indexer.softmax_scale,
            "index_keys": self._rotate_index(index_keys[:, :, None])[:, :, 0],
        }

    def project(self, out: torch.Tensor) -> torch.Tensor:
        """Turn sparsemla's `[queries, heads, 512]` into the layer's output."""
        return self.module.o_proj(torch.einsum("thc,hdc->thd", out.float(), self.value_up).flatten(1))
