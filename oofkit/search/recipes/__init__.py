"""Built-in recipes, one per module. `slugs` and `columns` identify each one's competition."""
