"""The models that users construct."""
