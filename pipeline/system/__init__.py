"""Devices, files, progress and errors."""
