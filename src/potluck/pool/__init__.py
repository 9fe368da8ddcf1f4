"""Several machines as one pipeline: a host that coordinates, members that hold layers, and clients."""
