"""Keeps weights within a budget: plans what stays on the device, and streams the rest from files or host memory."""
