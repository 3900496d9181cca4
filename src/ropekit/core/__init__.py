"""Everything between a public call and a backend: its description, checks, plans and operators. Private."""
