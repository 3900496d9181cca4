"""What a call is: its options, operands, layout and checks."""
