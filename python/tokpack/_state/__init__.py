"""The saved states of loaders and streams."""
