"""OpenAI Responses, which is also the Open Responses specification."""
