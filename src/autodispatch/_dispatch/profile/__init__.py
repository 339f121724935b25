"""A machine's timings and cost model, and the file that holds them."""
