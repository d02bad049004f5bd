"""From what a user asks for to steps with keys, and the refusals on the way."""
