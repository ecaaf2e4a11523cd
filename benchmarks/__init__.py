"""Speed, memory and loss, each measured beside its peers. `make bench` runs them all."""
