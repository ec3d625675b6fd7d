"""Turns sampled tokens into text, reasoning and tool calls, in the format of each family of templates."""
