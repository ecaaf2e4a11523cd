"""Training across sites: links with latency, and all that crosses them."""
