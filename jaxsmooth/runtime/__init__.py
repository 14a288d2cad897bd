"""How `js.*` calls JAX: settings, compilation, padding and atomic files."""
