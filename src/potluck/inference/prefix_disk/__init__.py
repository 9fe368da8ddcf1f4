"""The prefix cache on disk: KV rows and recurrent states, found by their tokens after a restart."""
