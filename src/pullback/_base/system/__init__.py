"""All that depends on the operating system. The rest of the package is the same on each."""
