"""Response distributions, one `Family` a module, and their links."""
