"""From a module to our programs, by way of `torch.export`."""
