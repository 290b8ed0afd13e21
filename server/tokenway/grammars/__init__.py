"""JSON Schemas from requests: what they say, what they cost, and what a grammar can hold to."""
