"""The trajectory viewer: its static files, and the routes that they call."""
