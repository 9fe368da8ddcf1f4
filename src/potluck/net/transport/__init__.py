"""Identities, invites, and encrypted streams of checked messages. Only this package imports hivemind."""
