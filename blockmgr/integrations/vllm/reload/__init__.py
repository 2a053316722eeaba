"""A trainer's tensors into a running vLLM model: this rank's share, as a fresh start would load it, or nothing.

The model's own loader runs on a shadow of the model, and `trace` follows where every byte would go. `plan` turns that
into the slices that the rank needs. `verdict` refuses unless the traces of all ranks show that the publication and the
model fit each other exactly. All of that happens while the engine serves. Only `install` writes, and `served` leads.

vLLM has a load plan of its own from 0.35, and tests compare the two. It cannot be used here: it is made inside an open
update, when the server is paused and has zeroed some weights, and not at all with --enable-lora.
"""
