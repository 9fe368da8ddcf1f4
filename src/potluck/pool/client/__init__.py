"""A machine that uses a pool. It runs the embedding and the head itself."""
