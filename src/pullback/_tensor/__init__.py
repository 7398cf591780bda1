"""The lazy `Tensor`, its functions, trees of tensors, pending work and `compile`."""

# Tensor's operators call the function modules, which need the class, so it must load first.
from pullback._tensor import tensor as tensor
