"""Plain torch, which runs on any device."""
