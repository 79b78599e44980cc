"""Compares sparsemla with Transformers on the hidden states and logits that capture.py saved.

It exits with 1 if a figure is outside its bound.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from deepseek_layer import DeepseekLayer
from safetensors.torch import load_file, save_file

import sparsemla

LEAST_OVERLAP = 0.95
# Transformers computes in float32 here. We round the queries to bfloat16, and the cache to 8 or 4 significant bits.
OUTPUT_BOUNDS = {"bf16": 6e-3, "deepseek_v32": 3e-2}
SAMPLING_SETTINGS: tuple[dict[str, float], ...] = (
    {"top_k": 50},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.05},
)
PROCESSORS = {  # In the order that `generate` applies them.
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("capture", type=Path, help="the file that capture.py wrote")
    add("--layer", type=Path, default="layer.safetensors", help="where to save the tensors for sparsemla run --input")
    fast_backends = [name for name in sparsemla.backends() if name != "reference"]
    add("--backends", nargs="+", choices=sparsemla.backends(), default=fast_backends, help="those to compare")
    add("--top-k", type=int, default=2048, help="tokens that the indexer selects")
    add("--queries", type=int, default=256, help="the last tokens, whose results are compared")
    add("--heads", type=int, default=16, help="attention heads: the model's 128, shared by 8 GPUs")
    add("--draws", type=int, default=10_000, help="samples from each row of logits")
    return parser.parse_args()


def show(label: str, figures: str, passed: bool) -> bool:
    print(f"  {'ok' if passed else 'FAILED':<8}{label:<54}{figures}", flush=True)
    return passed


def run_layer_file(path: Path, *options: str) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.safetensors")
        command = [sys.executable, "-m", "sparsemla", "run", "--input", str(path), "--output", str(results), *options]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode != 0:
            raise SystemExit(run.stdout + run.stderr)
        return load_file(results)


def compare_selection(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    overlap = torch.stack([torch.isin(*row).float().mean() for row in zip(ours, theirs, strict=True)])
    figures = f"overlap {overlap.mean():.2%}, in the worst row {overlap.min():.2%}"
    return show("selection", figures, bool(overlap.min() >= LEAST_OVERLAP))


def row_errors(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    return (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)


def compare_output(ours: torch.Tensor, theirs: torch.Tensor, cache_format: str) -> bool:
    error = row_errors(ours, theirs)
    figures = f"relative error {error.mean():.1e}, in the worst row {error.max():.1e}"
    return show(f"output, {cache_format} cache", figures, bool(error.max() <= OUTPUT_BOUNDS[cache_format]))


def frequencies(tokens: torch.Tensor, vocabulary: int) -> torch.Tensor:
    return torch.stack([row.bincount(minlength=vocabulary) for row in tokens]) / tokens.shape[1]


def compare_sampling(logits: torch.Tensor, setting: dict[str, float], draws: int, backend: str) -> bool:
    """Measure the total variation distance from Transformers' distribution, beside that of PyTorch's own draws."""
    processors = [make(setting[name]) for name, make in PROCESSORS.items() if name in setting]
    expected = transformers.LogitsProcessorList(processors)(None, logits.clone()).softmax(dim=-1)
    their_tokens = torch.multinomial(expected, draws, replacement=True, generator=torch.Generator().manual_seed(0))

    repeated = logits.to("cuda" if backend.startswith("sm") else "cpu")[:, None].expand(-1, draws, -1)
    our_tokens = torch.stack(
        [
            sparsemla.sample(rows, **setting, rule="top_p_first", seed=seed, backend=backend)[0].cpu().long()
            for seed, rows in enumerate(repeated)
        ]
    )
    ours, theirs = (
        float((frequencies(tokens, logits.shape[1]) - expected).abs().sum(dim=-1).mean() / 2)
        for tokens in (our_tokens, their_tokens)
    )
    excluded = int((expected.gather(1, our_tokens) == 0).sum())
    # One draw moves the mean distance by at most 1 / n, so by McDiarmid's inequality chance passes this once in 10^5.
    allowance = 3.4 * our_tokens.numel() ** -0.5
    label = "sample " + " ".join(f"{name}={value}" for name, value in setting.items())
    figures = f"distance {ours:.4f} (PyTorch {theirs:.4f}), {excluded} draws of excluded tokens"
    return show(label, figures, excluded == 0 and ours <= theirs + allowance)


@torch.inference_mode()
def main() -> int:
    args = parse_arguments()
    captured = load_file(args.capture)
    tokens = len(captured["hidden_states"])
    if not 0 < args.queries <= tokens - 2 * args.top_k:
        raise SystemExit(f"{tokens} tokens are too few for {args.queries} queries that each see twice --top-k")

    layer = DeepseekLayer(captured["hidden_states"], args.heads, args.top_k)
    their_output, their_selection = layer.run(args.queries)
    # With "indices" in the file, attention reads Transformers' selection, while the results hold ours.
    tensors = {**layer.tensors(args.queries), "indices": their_selection, "logits": captured["logits"]}
    settings = {"model": "deepseek-v3.2", "top_k": str(args.top_k), "scale": repr(layer.module.scaling)}
    save_file({name: x.contiguous() for name, x in tensors.items()}, args.layer, {"format_version": "1", **settings})
    print(f"Saved {args.layer}: {tokens:,} tokens, {args.queries} queries, {args.heads} heads, top-k {args.top_k:,}")

    # The outputs would also agree if the selection hardly mattered, so show how much it does.
    dense = layer.project(run_layer_file(args.layer, "--model", "deepseek-v3")["out"])
    print(f"For scale: attending to every token moves the output by {row_errors(dense, their_output).mean():.1e}")

    verdicts = []
    for backend in args.backends:
        print(f"\n{backend}")
        results = {
            name: run_layer_file(args.layer, "--backend", backend, "--cache-format", name) for name in OUTPUT_BOUNDS
        }
        verdicts.append(compare_selection(results["deepseek_v32"]["indices"], their_selection))
        verdicts += [compare_output(layer.project(run["out"]), their_output, name) for name, run in results.items()]
        verdicts += [compare_sampling(captured["logits"], each, args.draws, backend) for each in SAMPLING_SETTINGS]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
