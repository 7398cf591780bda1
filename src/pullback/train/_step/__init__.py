"""The work on one batch. It changes only tensors, so a replay may skip any of it.

Start at `steps`, which runs the model and the loss (`calls`, `forward`), finds the gradient
(`gradients`), adds it to those of earlier batches (`accumulation`), and adds the loss and the
metrics to their running sums (`measuring`, `sums`, `kept`, `reports`).

Several batches must give what one large batch gives. So the loss is split into `terms`, each a sum
over the samples and a divisor. These modules find them, only while a step is traced or followed:

1. `dependence` logs the step's ops, and `values` walks back through them.
2. `batch_axis` finds the axis of the samples, and `kinds` follows it through each op.
3. `splitting` takes the loss apart at its sums and quotients. `divisors` says which quotients are
   means, by the graph (`patterns`) or by where a Python number came from (`numbers`, `bytecode`).

`hints` holds what the learner knows beside the batch. Metrics ask `targets` and `padding` how the
loss has read its targets, and which outputs it has left out.
"""
