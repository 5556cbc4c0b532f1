"""What crossing the border costs, beside the other ways to cross it."""
