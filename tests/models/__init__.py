"""The library against the models that Transformers defines, with random weights."""
