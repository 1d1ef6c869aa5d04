"""The one place where the whole Config is read, and each part is handed its own settings."""
