"""How far outputs are from the reference, in constant memory."""
