"""The plugin for vLLM, which finds it through an entry point. `SPARSEMLA_STAGES` switches it on."""

from sparsemla.integrations._engines.opt_in import chosen_stages

__all__ = ["TESTED_VERSION", "register"]

TESTED_VERSION = "0.35.0"


def register() -> None:
    """Route the stages that `SPARSEMLA_STAGES` names. vLLM calls this in each of its processes."""
    stages = chosen_stages("vllm", TESTED_VERSION)
    if not any(stages):
        return
    from sparsemla.integrations.vllm import _attention, _indexer

    if stages.scores:
        _indexer.route_scores(with_top_k=stages.top_k)
    if stages.top_k:
        _indexer.route_top_k()
    if stages.attention:
        _attention.route()
