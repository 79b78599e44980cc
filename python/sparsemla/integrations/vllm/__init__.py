"""The plugin for vLLM, which finds it through `sparsemla_plugins`. `SPARSEMLA_STAGES` switches it on."""

from sparsemla.integrations._engines.opt_in import chosen_stages, shadow_steps
from sparsemla.integrations._engines.release import check_release
from sparsemla.integrations.vllm._interface import DEEPSEEK_V4_INTERFACE, INTERFACE, SAMPLER_INTERFACE

__all__ = ["TESTED_VERSIONS", "register"]

TESTED_VERSIONS = ("0.35.0", "0.36.0")


def register() -> None:
    """Route the stages that `SPARSEMLA_STAGES` names. vLLM calls this in each of its processes."""
    stages = chosen_stages()
    steps = shadow_steps(stages)
    if not any(stages):
        return
    interface = INTERFACE | (SAMPLER_INTERFACE if stages.sampler else {})
    check_release("vllm", TESTED_VERSIONS, interface | (DEEPSEEK_V4_INTERFACE if stages.deepseek_v4 else {}))
    from sparsemla.integrations.vllm import (
        _backends,
        _indexer,
        _pools,
        _queries,
        _sampler,
        _shadow,
        _top_k,
        _v4_attention,
        _v4_indexer,
    )

    if stages.queries:
        _queries.route()
    if stages.scores:
        _indexer.route(with_top_k=stages.top_k)
        _pools.route(with_top_k=stages.top_k)
    if stages.top_k:
        _top_k.route()
    if stages.attention:
        _backends.register()
    if stages.sampler:
        _sampler.route()
    if stages.deepseek_v4:
        _v4_indexer.route()
        _v4_attention.route()
    if stages.attention or steps:
        _pools.keep_indices_in_buffer()
    if steps:
        _shadow.watch(stages, steps)
