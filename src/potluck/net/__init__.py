"""Identities, invites, and encrypted streams of messages. It knows nothing of models."""
