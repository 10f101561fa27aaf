"""What can be measured without a GPU: instructions in main loops, and time on the host."""
