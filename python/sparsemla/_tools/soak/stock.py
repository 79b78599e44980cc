"""Random rows that stand for a model. A token's keys follow from its id, so any cache can be rebuilt from scratch."""

import ml_dtypes
import numpy as np

from sparsemla._tools.models import Model
from sparsemla._tools.workload import Tensors

TOKEN_IDS = 4099
QUERY_IDS = 127
_VOCABULARY = 50_257


class Stock:
    """Tensors by the names that a layer file uses: `keys` has a row for each token id, `queries` for each query id."""

    def __init__(self, model: Model, seed: int) -> None:
        rng = np.random.default_rng(seed)

        def normal(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, np.float32)

        q = normal(QUERY_IDS, model.heads, model.width) * (2 / (model.scale * model.width**0.5))
        self.queries: Tensors = {"q": q.astype(ml_dtypes.bfloat16)}
        self.keys: Tensors = {"kv": normal(TOKEN_IDS, model.width)}
        self.logits = 3 * normal(QUERY_IDS, _VOCABULARY)
        self.parameters: Tensors = {}
        if model.sparse:
            self.keys["index_keys"] = normal(TOKEN_IDS, model.index_width)
            self.queries["index_q"] = normal(QUERY_IDS, model.index_heads, model.index_width)
            self.queries["index_weights"] = 0.5 + normal(QUERY_IDS, model.index_heads)
        if model.pooled:
            self.keys["index_gates"] = normal(TOKEN_IDS, model.index_width)
            self.parameters["index_ape"] = normal(model.kpool, model.index_width)
        if model.compressed:  # An entry takes the rows of its last token.
            self.keys["compressed_kv"] = normal(TOKEN_IDS, model.width)
            self.parameters["sinks"] = normal(model.heads)
