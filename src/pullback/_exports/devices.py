# ruff: noqa: F401
from pullback._tensor.devices import device, to_device
