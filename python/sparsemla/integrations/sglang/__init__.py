"""The plugin for SGLang, which finds it through an entry point. `SPARSEMLA_STAGES` switches it on."""

from sparsemla.integrations._engines.opt_in import chosen_stages

__all__ = ["TESTED_VERSION", "register"]

TESTED_VERSION = "1.0.1"


def register() -> None:
    """Route the stages that `SPARSEMLA_STAGES` names. SGLang calls this in each of its processes."""
    try:
        stages = chosen_stages("sglang", TESTED_VERSION)
    except (ValueError, RuntimeError) as refusal:
        # SGLang logs a plugin's exception and carries on, which would serve without what was asked for.
        raise SystemExit(str(refusal)) from refusal
    if not any(stages):
        return
    from sparsemla.integrations.sglang import _attention, _indexer, _top_k

    if stages.scores or stages.top_k:
        _indexer.route(stages)
    if stages.top_k:
        _top_k.route()
    if stages.top_k or stages.attention:
        _attention.route(stages)
