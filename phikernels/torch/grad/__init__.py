"""Makes an op differentiable: autograd, forward mode, vmap, and writes that autograd must see."""
