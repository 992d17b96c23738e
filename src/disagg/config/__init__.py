"""The one YAML schema, and reading it with errors that point at a line."""
