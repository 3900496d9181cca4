"""Ways into other frameworks that need no change to their code."""
