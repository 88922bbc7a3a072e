"""Where weights live while they are off the device, and how they get onto it."""
