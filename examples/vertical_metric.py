"""Three parties hold different features of the same people, and only one knows the labels.

They fit a logistic model together, and all learn its accuracy. The residuals that the label holder
shares do give the labels away; a real deployment encrypts or perturbs them.
"""

import numpy as np

import thinwire as tw

PARTIES, LABEL_HOLDER, PEOPLE = 3, 1, 2000


def train(group, features, labels):
    vertical = group.with_split("vertical", label_rank=LABEL_HOLDER)
    weights, scores = np.zeros(features.shape[1]), np.zeros(PEOPLE)

    # Only the label holder runs these two.
    def residuals():
        return 1 / (1 + np.exp(-scores)) - labels

    def accuracy():
        return vertical.ratio(np.sum((scores > 0) == labels), PEOPLE)

    for _ in range(50):
        weights -= features.T @ vertical.apply_with_labels(residuals) / PEOPLE
        # Under `vertical` a sum stays local, so the partial scores add up over the plain group.
        scores = group.sum(features @ weights)
    return vertical.apply_with_labels(accuracy)


def main():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(PARTIES, PEOPLE, 4))
    labels = features.sum(axis=(0, 2)) + rng.normal(size=PEOPLE) > 0

    def party(group):
        return train(group, features[group.rank], labels if group.rank == LABEL_HOLDER else None)

    for rank, accuracy in enumerate(tw.run_local(party, PARTIES)):
        print(f"party {rank}: accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
