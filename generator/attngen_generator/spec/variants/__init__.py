"""The user's own variants: from a spec's expressions to checked trees, and from those to an axis and code."""
