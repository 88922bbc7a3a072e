"""LoRAs: `files` loads them into peft's layers, and `adapters` makes those layers inputs of a graph."""
