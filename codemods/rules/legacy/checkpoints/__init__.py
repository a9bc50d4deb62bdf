"""What a project saves with `torch.save`, and which `torch.load` reads it."""
