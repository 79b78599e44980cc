"""The settings that both the command line and a layer file's metadata can give, as text."""

import argparse
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from sparsemla._formats import attention_formats
from sparsemla._tools.errors import CommandError
from sparsemla._tools.models import DEFAULT_MODEL, KEY_HEAD_FORMATS, MODELS, MOST_TOKENS, Model

Parser = Callable[[str], Any]


def whole_number(least: int, most: int) -> Parser:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ValueError(f"{text!r} is not a whole number from {least:,} to {most:,}")
        return int(text)

    return parse


def option(parse: Parser) -> Parser:
    """Make argparse show the parser's own message."""

    def parse_option(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_option


def number_option(least: int, most: int) -> Parser:
    return option(whole_number(least, most))


def one_of(names: Collection[str]) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"{text!r} is not one of {', '.join(names)}")
        return text.lower()

    return parse


def _positive_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"{text!r} is not a positive number")
    return value


PARSERS: dict[str, Parser] = {
    "model": one_of(MODELS),
    "cache_format": one_of(attention_formats()),
    "top_k": whole_number(1, MOST_TOKENS),
    "scale": _positive_number,
}


def model_from(settings: Mapping[str, Any]) -> Model:
    """Return the named model, changed by the other settings."""
    changes = dict(settings)
    model = MODELS[changes.pop("model", DEFAULT_MODEL)]
    if "top_k" in changes and not model.sparse:
        raise CommandError(f"top_k is {changes['top_k']}, but {model.name} is dense and selects nothing")
    if "top_blocks" in changes and not model.top_blocks:
        raise CommandError(f"--top-blocks is {changes['top_blocks']}, but {model.name} has no two-level selection")
    model = replace(model, **changes)
    if model.block > 1 and model.top_k == 1:
        raise CommandError(f"top_k is 1, but {model.name} always takes the query's own block and would select nothing")
    formats: Collection[str] = KEY_HEAD_FORMATS if model.key_heads else attention_formats(model.width)
    if model.cache_format not in formats:
        raise CommandError(
            f"the cache format is {model.cache_format}, but {model.name} has width {model.width} "
            f"and takes {', '.join(formats)}"
        )
    return model


def as_text(model: Model) -> dict[str, str]:
    """Return the settings from which `model_from` makes this model."""
    text = {"model": model.name, "cache_format": model.cache_format, "scale": repr(model.scale)}
    counts = {"top_k": model.top_k, "top_blocks": model.top_blocks}
    return text | {name: str(count) for name, count in counts.items() if count}
