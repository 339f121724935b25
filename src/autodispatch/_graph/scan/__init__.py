"""What is done to a loop: its derivatives, its checkpoints and its lowering."""
