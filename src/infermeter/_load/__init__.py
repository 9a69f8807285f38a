"""When to send. No I/O and no clock, so the driver and the simulator share it."""
