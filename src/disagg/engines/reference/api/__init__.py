"""The reference engine's OpenAI API: requests, templates and replies."""
