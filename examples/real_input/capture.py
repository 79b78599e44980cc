"""Saves a pretrained language model's hidden states and logits on real text, for compare.py.

This is the only step that downloads a model.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

LAST_POSITIONS = 256
LOGIT_ROWS = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; else a chapter of Python's language reference")
    parser.add_argument("--tokens", type=int, default=4352, help="how much of the text to use")
    return parser.parse_args()


def most_uncertain(logits: torch.Tensor) -> torch.Tensor:
    """Return the rows with the highest entropy. Where a model is sure, every sampler agrees."""
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    return logits[entropy.topk(min(LOGIT_ROWS, len(logits))).indices]


@torch.inference_mode()
def main() -> None:
    args = parse_arguments()
    text = args.text.read_text(encoding="utf-8") if args.text else topics["specialnames"]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if not 0 < args.tokens <= model.config.max_position_embeddings:
        raise SystemExit(f"--tokens is {args.tokens}, but the model takes 1 to {model.config.max_position_embeddings}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=args.tokens).input_ids
    if ids.shape[1] < args.tokens:
        raise SystemExit(f"--tokens is {args.tokens}, but the text has only {ids.shape[1]}")

    result = model(ids, output_hidden_states=True, use_cache=False, logits_to_keep=LAST_POSITIONS)
    layer = len(result.hidden_states) // 2
    tensors = {"hidden_states": result.hidden_states[layer][0].bfloat16(), "logits": most_uncertain(result.logits[0])}
    source = f"{args.model}, after layer {layer}"
    save_file(tensors, args.output, {"source": source})
    print(f"Saved {args.tokens:,} hidden states of {source}, and {len(tensors['logits'])} rows of logits")


if __name__ == "__main__":
    main()
