"""The plugin that runs inside vLLM, and the agent's side of it."""
