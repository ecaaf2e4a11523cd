"""Federated averaging of NumPy weights. Updates are plain bytes, so any channel can carry them."""

import numpy as np

import thinwire as tw

CLIENTS, FEATURES, ROUNDS = 8, 1024, 30


def client_update(weights, inputs, targets):
    """Train on private data, and return the change in the weights at 2 bits per value."""
    local = weights.copy()
    for _ in range(5):
        local -= 0.1 * inputs.T @ (inputs @ local - targets) / len(targets)
    return bytes(tw.encode(local - weights, tw.Rotated(bits=2)))


def server_step(weights, uploads, counts):
    """Bytes alone are enough to decode; `out` refuses an update of another shape or dtype."""
    updates = [tw.decode(upload, np.empty_like(weights)) for upload in uploads]
    return weights + np.average(updates, axis=0, weights=counts).astype(weights.dtype)


def main():
    rng = np.random.default_rng(0)
    truth = rng.standard_normal(FEATURES, np.float32)
    counts = rng.integers(400, 800, CLIENTS)
    datasets = [rng.standard_normal((count, FEATURES), np.float32) for count in counts]

    weights = np.zeros_like(truth)
    for _ in range(ROUNDS):
        uploads = [client_update(weights, inputs, inputs @ truth) for inputs in datasets]
        weights = server_step(weights, uploads, counts)

    print(f"an update takes {len(uploads[0])} bytes instead of {weights.nbytes}")
    print(f"relative error {np.linalg.norm(weights - truth) / np.linalg.norm(truth):.4f}")


if __name__ == "__main__":
    main()
