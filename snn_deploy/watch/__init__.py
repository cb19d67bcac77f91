"""Run a private copy of the user's model, and watch it. Capture and live counting both build on this."""
