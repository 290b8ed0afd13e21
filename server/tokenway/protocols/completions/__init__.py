"""OpenAI text completions."""
