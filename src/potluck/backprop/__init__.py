"""A chain that learns: losses, gradients and updates for a paged model, inside its budget."""
