"""Parsing a reply into reasoning, content and tool calls."""
