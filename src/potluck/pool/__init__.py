"""Several machines as one chain: a host that coordinates, members that hold layers, and clients."""
