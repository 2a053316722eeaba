"""Checkpoint-format tensors into a running vLLM model: all of them, as a fresh start would load them, or none.

`dry_run` runs the model's own loader on placeholders, and traces where every byte would go. `judge` refuses unless
the traces of all ranks show that the publication and the model fit each other exactly. Only then does `install` write.
"""
