"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC 2011), on Python integers."""

WORD = 0xFFFFFFFF
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox4x32(counter, key):
    for _ in range(10):
        high0, low0 = divmod(MULTIPLIERS[0] * counter[0], 2**32)
        high1, low1 = divmod(MULTIPLIERS[1] * counter[2], 2**32)
        counter = (high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0)
        key = ((key[0] + KEY_STEPS[0]) & WORD, (key[1] + KEY_STEPS[1]) & WORD)
    return counter


def uniform(seed, offset, row, stream=0):
    """The sampler's `u`. Negative seeds and offsets stand for their two's complement."""
    counter = (offset & WORD, (offset >> 32) & WORD, row, stream)
    return (philox4x32(counter, (seed & WORD, (seed >> 32) & WORD))[0] & 0x7FFFFFFF) / 2**31
