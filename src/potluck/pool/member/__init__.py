"""A machine that lends its memory: it holds a range of layers and runs them for clients."""
