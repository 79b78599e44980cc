"""`sampler`, through vLLM's own `Sampler` and `RejectionSampler`, with their kernels in Triton's interpreter."""

# ruff: noqa: E402
from types import SimpleNamespace

import numpy as np
import pytest

from .installed import assert_interface_is_whole, require_engine

require_engine("vllm")

import torch
from vllm import SamplingParams
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

import sparsemla
from sparsemla.integrations import vllm as plugin

from .vllm_layer import start_vllm

VOCABULARY, SLOTS, PROMPT, DRAFTS = 500, 12, 40, 3
CPU = torch.device("cpu")
PENALTIES = {"repetition_penalty": 1.8, "frequency_penalty": 0.7, "presence_penalty": 0.4}
REQUESTS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "top_p": 0.9, "seed": 1},
    "filtered": {"temperature": 1.5, "top_k": 20, "min_p": 0.05, "top_p": 0.8, "seed": -2},
    "logprobs": {"logprobs": 3, "seed": 3},
    "penalised": {"temperature": 0, **PENALTIES},
    "penalised and seeded": {"top_k": 5, "seed": 4, **PENALTIES},
    "biased": {"temperature": 0, "logit_bias": {7: 100.0}},
    "restricted": {"allowed_token_ids": [3, 5, 8], "seed": 5},
}
GREEDY = [name for name, options in REQUESTS.items() if options.get("temperature") == 0]


def speculation(**changes):
    settings = {
        "num_speculative_tokens": DRAFTS,
        "draft_sample_method": "greedy",
        "rejection_sample_method": "standard",
        "enable_adaptive_verification": False,
    }
    unset = dict.fromkeys(["draft_temperature_scale", "fly_entropy_threshold", "fly_entropy_top_k"])
    return SimpleNamespace(**unset | settings | changes)


def model(history):
    """bf16 logits that depend on the length and the last token. The first token leads, so penalties matter."""
    logits = torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(len(history) * VOCABULARY + history[-1]))
    logits[history[0]] = 4
    return (2 * logits).bfloat16()


class Engine:
    """What vLLM's model runner does around its samplers. A request's prompt ends with one token of output."""

    def __init__(self, names, drafting=None, **settings):
        config = SimpleNamespace(speculative_config=drafting, reasoning_config=None)
        self.states = RequestState(SLOTS, 2 * PROMPT, 64, DRAFTS, VOCABULARY, CPU, use_dense_all_token_ids=True)
        self.sampler = Sampler(vllm_config=config, max_num_reqs=SLOTS, vocab_size=VOCABULARY, device=CPU,
                               req_states=self.states, **settings)  # fmt: skip
        self.rejection_sampler = drafting and RejectionSampler(self.sampler, drafting, CPU)
        self.histories = {}
        for name in names:
            tokens = np.random.default_rng(list(REQUESTS).index(name)).integers(VOCABULARY, size=PROMPT).tolist()
            self.histories[name] = [*tokens, tokens[0]]
            self.states.add_request(name, PROMPT, self.histories[name], PROMPT, PROMPT)
            self.sampler.add_request(self.states.req_id_to_index[name], SamplingParams(**REQUESTS[name]))
        self.states.apply_staged_writes()
        self.sampler.apply_staged_writes()

    def batch(self, drafts):
        sequences = [history + drafts.get(name, []) for name, history in self.histories.items()]
        counts = np.int32([1 + len(drafts.get(name, [])) for name in self.histories])
        rows = [
            tokens[: len(tokens) - back] for tokens, n in zip(sequences, counts, strict=True) for back in range(n)[::-1]
        ]
        slots = np.int32([self.states.req_id_to_index[name] for name in self.histories])
        offsets, lengths = np.int32([0, *counts.cumsum()]), torch.IntTensor(list(map(len, sequences)))
        return torch.stack(list(map(model, rows))), SimpleNamespace(
            num_reqs=len(slots),
            idx_mapping=torch.from_numpy(slots),
            idx_mapping_np=slots,
            expanded_idx_mapping=torch.from_numpy(slots.repeat(counts)),
            expanded_local_pos=torch.IntTensor([depth for count in counts for depth in range(count)]),
            cu_num_logits=torch.from_numpy(offsets),
            cu_num_logits_np=offsets,
            logits_indices=torch.arange(len(rows)),
            positions=torch.tensor([len(row) - 1 for row in rows]),
            input_ids=torch.IntTensor([row[-1] for row in rows]),
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
        )

    def step(self, drafts=None):
        """Returns each request's new tokens."""
        logits, batch = self.batch(drafts or {})
        before = logits.clone()
        self.output = output = self.rejection_sampler(logits, batch) if drafts else self.sampler(logits, batch)
        assert torch.equal(logits, before) and output.sampled_token_ids.dtype == torch.int64
        assert torch.equal(output.num_sampled + output.num_rejected, batch.cu_num_logits.diff())
        new = {
            name: output.sampled_token_ids[i, : output.num_sampled[i]].tolist() for i, name in enumerate(self.histories)
        }
        for name, tokens in new.items():
            self.histories[name] += tokens
            for token in tokens:
                self.sampler.penalties_state.output_bin_counts[self.states.req_id_to_index[name], token] += 1
        return new

    def generate(self, steps):
        for _ in range(steps):
            self.step()
        return {name: history[PROMPT + 1 :] for name, history in self.histories.items()}


class UnpinnedBuffer(buffer_utils.UvaBuffer):
    def __init__(self, size, dtype):
        self.cpu = self._uva = torch.zeros(size, dtype=dtype)
        self.np = self.cpu.numpy()


@pytest.fixture
def start(opt_in, monkeypatch):
    monkeypatch.setattr(buffer_utils, "UvaBuffer", UnpinnedBuffer)
    monkeypatch.setattr(topk_topp_sampler, "HAS_TRITON", False)  # That kernel asks the GPU for its size.
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
    return lambda stages: start_vllm(opt_in, monkeypatch, stages)


def test_greedy_tokens_are_vllm_s(start, plugin_log):
    start("")
    theirs = Engine(GREEDY).generate(3)
    start("sampler")
    ours = Engine(REQUESTS).generate(3)
    assert theirs == {name: ours[name] for name in GREEDY}
    assert theirs["biased"] == [7] * 3 and set(ours["restricted"]) <= {3, 5, 8}
    assert plugin_log() == ["sparsemla runs sampler"]


@pytest.mark.parametrize("name", ["seeded", "filtered", "logprobs", "penalised and seeded"])
def test_a_seeded_request_draws_as_the_library_does_in_any_batch(start, name):
    start("sampler")
    engine = Engine([name])
    history = list(engine.histories[name])
    options = {option: value for option, value in REQUESTS[name].items() if option != "logprobs"}
    options["seed"] = torch.tensor([options["seed"]])
    for _ in range(3):
        past = {"history": torch.IntTensor([history]), "prompt_lengths": torch.IntTensor([PROMPT])}
        history += sparsemla.sample(model(history)[None], offset=len(history) - 1, **past, **options)[0].tolist()
    assert engine.generate(3)[name] == Engine(REQUESTS).generate(3)[name] == history[PROMPT + 1 :]


def test_the_filters_keep_what_vllm_s_keep(start):
    start("sampler")
    engine = Engine(["filtered"])
    logits, batch = engine.batch({})
    logits = logits.float() + torch.linspace(0, 1e-3, VOCABULARY)  # vLLM keeps all that tie at a cut.
    slots, draws = batch.idx_mapping, 2000
    rest = batch.input_ids, batch.expanded_local_pos, batch.seq_lens.numpy()
    kept = engine.sampler.apply_sampling_params(logits, slots, slots, batch.idx_mapping_np, batch.positions, *rest)[0]
    many = logits.expand(draws, -1), slots.repeat(draws), slots, batch.idx_mapping_np, torch.arange(draws)
    tokens, _ = engine.sampler.sample(*many, *rest)
    frequencies = tokens.bincount(minlength=VOCABULARY) / draws
    assert torch.equal(frequencies > 0, kept.isfinite())
    torch.testing.assert_close(frequencies, kept.softmax(0), rtol=0, atol=0.03)


def test_logprobs_describe_the_raw_logits_and_the_drawn_token(start):
    start("sampler")
    engine = Engine(REQUESTS)
    expected = engine.batch({})[0].float().log_softmax(-1)
    engine.step()
    found = engine.output.logprobs_tensors
    assert torch.equal(found.logprob_token_ids[:, :1], engine.output.sampled_token_ids)
    torch.testing.assert_close(found.logprobs, expected.gather(1, found.logprob_token_ids))
    torch.testing.assert_close(found.logprobs[:, 1:], expected.topk(3).values)


def test_drafts_change_no_token(start):
    start("sampler")
    plain = Engine(REQUESTS).generate(DRAFTS + 2)
    plain = {name: tokens[1:] for name, tokens in plain.items()}
    right = dict(zip(REQUESTS, [3, 3, 2, 0, 3, 2, 1, 1], strict=True))
    drafts = {name: [*plain[name][:count], plain[name][count] ^ 1][:DRAFTS] for name, count in right.items()}
    drafts["biased"], drafts["restricted"] = plain["biased"][:1], [*plain["restricted"][:1], -1]
    engine = Engine(REQUESTS, speculation())
    engine.step()  # vLLM refuses the drafts of a request's first step.
    assert engine.step(drafts) == {name: plain[name][: count + 1] for name, count in right.items()}


@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        ({"logprobs_mode": "processed_logprobs"}, "processed logprobs"),
        ({"drafting": speculation(draft_sample_method="probabilistic")}, "draft probabilities"),
        ({"drafting": speculation(rejection_sample_method="block")}, "another rule for accepting drafts"),
    ],
)
def test_other_settings_stay_with_vllm(start, plugin_log, settings, obstacle):
    start("")
    theirs = Engine(["seeded"], **settings).generate(2)
    start("sampler")
    assert Engine(["seeded"], **settings).generate(2) == theirs
    assert plugin_log() == [f"sparsemla does not run sampler: the call uses {obstacle}"]


def test_all_leaves_the_sampler_out(start, plugin_log):
    start("all")
    Engine(["greedy"]).step()
    assert plugin_log() == []


def test_the_interface_names_all_that_is_replaced(start, monkeypatch):
    monkeypatch.setattr(plugin, "INTERFACE", plugin.STAGE_INTERFACES["sampler"])
    assert_interface_is_whole(plugin, "vllm", lambda: start("sampler"))
