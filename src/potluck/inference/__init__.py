"""Generating text: loading, the scheduler, sampling and speculative decoding."""
