"""What a recording is made of: calls, what each one means, and their form for the compiler.

Nothing here runs a tape, or knows of the Python code that made it.
"""
