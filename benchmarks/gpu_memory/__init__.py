"""How close the GPU estimate comes to published runs, and to steps that torch itself takes."""
