"""The id hashes beside vectorised NumPy versions, on two threads."""

import numpy as np

import thinwire as tw
from benchmarks.timing import best_times, print_table, verdict

MODULO = 1_000_003


def index_hash_calls(ids):
    width = ids.itemsize
    powers = np.array([65537**k % 2**64 for k in reversed(range(width))], np.uint64)
    powers = powers.astype(ids.dtype)
    octets = ids.view(np.int8).reshape(-1, width)

    def bucket(hashes):
        return hashes - hashes // MODULO * MODULO  # NumPy's // has SIMD code, and its % has none

    def horner():
        hashes = octets[:, 0].astype(ids.dtype)
        for place in range(1, width):
            hashes *= 65537
            hashes += octets[:, place]
        return bucket(hashes)

    calls = {
        "thinwire": lambda: tw.index_hash(ids, MODULO),
        "horner": horner,
        "product": lambda: (octets @ powers) % MODULO,
        "product, //": lambda: bucket(octets @ powers),
    }
    for call in calls.values():
        np.testing.assert_array_equal(call(), horner())
    return calls


def mix_hash_calls(ids):
    def splitmix():
        bits = ids.astype(np.uint64) * 0x9E3779B97F4A7C15 + 0xE220A8397B1DCDAF
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> shift
            bits *= multiplier
        bits ^= bits >> 31
        return ((bits >> 32) * MODULO + ((bits & 0xFFFFFFFF) * MODULO >> 32) >> 32).astype(
            ids.dtype
        )

    np.testing.assert_array_equal(tw.mix_hash(ids, MODULO), splitmix())
    return {"thinwire": lambda: tw.mix_hash(ids, MODULO), "splitmix": splitmix}


def rows():
    for name, calls_for in (("index_hash", index_hash_calls), ("mix_hash", mix_hash_calls)):
        for dtype in ("int64", "int32"):
            for size in (100, 10_000, 4_000_000, 40_000_000):
                limits = np.iinfo(dtype)
                ids = np.random.default_rng(0).integers(limits.min, limits.max, size, dtype)
                ours, *peers = best_times(calls_for(ids), 0.05, 5 if size < 10**7 else 1).values()
                ratio = min(peers) / ours
                target = ""
                if size <= 10_000:
                    target = verdict(ratio, at_least=0.34)
                elif name == "index_hash":
                    target = verdict(ratio, at_least=8)
                per_id = ours / size * 1e9, min(peers) / size * 1e9
                yield f"{name}, {size:,} {dtype}", *per_id, ratio, target


def main():
    tw.set_threads(2)
    header = ["Case", "thinwire, ns per id", "NumPy, ns per id", "Speed-up", "Target"]
    print_table("Hashing", header, rows())


if __name__ == "__main__":
    main()
