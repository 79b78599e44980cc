"""Transformers' tensor parallelism, on two Gloo ranks over loopback."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

from hugging_face.replay import F32_ERROR, relative_errors
from hugging_face.tiny import COMMON, prompts, tiny_model, torch, transformers
from sparsemla.integrations.transformers import enable

RANKS = 2
# Transformers 5.17 does not shard the attention of deepseek_v3, and its plan for glm5_next fails in linear attention.
FAMILIES = ["deepseek_v32", "glm_moe_dsa"]
IDS, _ = prompts([50, 50])


@torch.no_grad()
def logits_and_heads(model_class, folder):
    sharding = transformers.distributed.DistributedConfig(tp_size=RANKS)
    model = enable(model_class.from_pretrained(folder, distributed_config=sharding))
    attention, heads = model.get_decoder().layers[-1].self_attn, []
    attention.q_b_proj.register_forward_hook(lambda module, args, q: heads.append(q.shape[-1] // attention.qk_head_dim))
    return model(IDS).logits.numpy().copy(), heads


def run_rank(rank, folder, classes):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), RANKS, rank)
    results = {family: logits_and_heads(model_class, folder / family) for family, model_class in classes.items()}
    torch.distributed.destroy_process_group()
    return results


def test_each_rank_attends_with_its_own_heads(tmp_path, monkeypatch, no_gradients):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Transformers would move each rank to a GPU.
    models = {family: tiny_model(family, index_topk=64) for family in FAMILIES}
    for family, model in models.items():
        model.save_pretrained(tmp_path / family)
    classes = {family: type(model) for family, model in models.items()}
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        for results in pool.map(run_rank, range(RANKS), [tmp_path] * RANKS, [classes] * RANKS):
            for family, (logits, heads) in results.items():
                assert heads == [COMMON["num_attention_heads"] // RANKS], family
                assert 0 < relative_errors(torch.from_numpy(logits), models[family](IDS).logits).max() <= F32_ERROR
