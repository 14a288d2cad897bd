"""The file format: its schema, its migrations, and reading and writing it."""
