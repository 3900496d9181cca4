"""From a call to a launch: what is worked out once, and how later calls find it."""
