"""The states that users hold, and their content apart from any layout in memory."""
