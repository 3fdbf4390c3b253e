"""From a graph to a program: its steps, their order and their memory."""
