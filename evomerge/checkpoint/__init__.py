"""Reads source checkpoints and LoRA adapters, and writes the merged ones."""
