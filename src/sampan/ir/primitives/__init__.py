"""The primitives, by family. Each is declared once, with all of its rules."""
