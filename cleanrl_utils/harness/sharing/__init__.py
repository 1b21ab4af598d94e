"""Runs that leave this machine: what is taken out of them, and their place on the Hugging Face Hub."""
