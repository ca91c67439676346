"""OpenAI's batch files: each line is a call of one of the HTTP APIs, with no HTTP."""
