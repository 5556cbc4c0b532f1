"""Models that others wrote, trained through pybridge and by torch.optim.AdamW."""
