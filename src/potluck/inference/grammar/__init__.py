"""Structured output: grammars for JSON schemas and tool calls, which llguidance turns into masks of tokens."""
