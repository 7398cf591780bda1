"""What every layer needs: trees, errors, source lines, settings and the operating system."""
