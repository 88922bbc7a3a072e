"""Shows what a program compiled and what slowed that down: the recorder, its page, and bytecode as Python."""
