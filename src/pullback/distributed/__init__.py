"""Training on several processes, called ranks. Everything here works in a single process too.

## Launchers

Restart number `k` of `pullback launch` uses the coordinator's port plus `k`. Other launchers are
recognised by their environment variables, and `PULLBACK_COORDINATOR` overrides the address:

- `torchrun` sets `RANK`, `WORLD_SIZE`, `LOCAL_RANK` and `LOCAL_WORLD_SIZE`. The ranks meet at
  `MASTER_ADDR`, on the port after `MASTER_PORT`.
- Slurm's `srun` sets `SLURM_PROCID`, `SLURM_STEP_NUM_TASKS` and `SLURM_LOCALID`. The ranks meet at
  the step's first node, on a port from 20000 to 29999. A script that you start in the shell of
  `srun --pty bash` works alone. If a job script exports `RANK` from the scheduler's variables, the
  scheduler supplies the local rank.
- Open MPI's `mpirun` sets `OMPI_COMM_WORLD_RANK`, `_SIZE`, `_LOCAL_RANK` and `_LOCAL_SIZE`.

On several hosts, each rank listens on the one address that leads to the coordinator, at a port that
the system picks. Ranks wait five minutes for each other to start, and say so after 20 seconds.
Later they wait up to 30 minutes, even at the end of the script, and say so after two. JAX code of
your own must come after the ranks first meet, for example at the first `Loader`.

A rank takes the GPU of its local rank and sees it as `gpu:0`, unless Slurm or a wrapper has left it
only one. More ranks than GPUs is an error. Ranks that the launcher has not pinned divide the cores
that the job is allowed, unless `PULLBACK_THREADS` is set.

## Data-parallel runs

- A `Loader` gives each rank its part of every batch, using rank 0's seed. Every rank needs access
  to all the data but loads only its own samples, except that a stream is read by all. With
  `shard=False`, and for any other iterable, the batches are the rank's own, and all ranks must have
  the same number of them.
- If a rank's part of a batch is empty, a `Learner` gives it a copy of another rank's sample with a
  weight of zero. In a hand-written loop, `drop_last=True` avoids empty parts.
- Each fit starts by copying rank 0's tensors and `pb.random` state to every rank. From
  `before_batch` to `after_loss`, and in the body of a `Run`, each rank draws its own random
  numbers. Elsewhere all draw the same. A warning tells you if the ranks end with different weights.
- Gradients are sent in buckets of 32 MiB. From `after_backward` on, `grads` and `loss` are those of
  the whole batch, while `inputs`, `targets` and `outputs` are the rank's part.
- On XLA, if all parts of a batch have the same shapes, the communication is inside the step's
  executable and may overlap with the backward pass. Otherwise it follows the backward pass.
- Under `accumulate`, gradients are exchanged once for each update. Reading `grads` before that is
  an exchange, which all ranks must make. With a sparse table, or a callback that has
  `after_backward`, they are exchanged for every batch.
- `history`, `evaluate` and `predict` are exact and the same on all ranks. So is `recent()` in a
  trigger's action and after a fit. Elsewhere it has the rank's own means.
- Rank 0's `BatchNorm` buffers are the ones that are validated and saved. `shared=True` costs two
  more exchanges in each step.
- If a trigger fires or a callback cancels on one rank, it does so on all, and the cancel with the
  widest scope wins.
- Only rank 0 uses the run folder, so the hosts need no shared disk.

## Failures

If a rank raises or is killed, the others fail at their next exchange and exit with the code 75. The
launcher ends any that remain within 10 seconds, and exits with the code of the rank that failed. If
a host falls silent, JAX ends the other ranks after 15 seconds. A launcher that has received a
signal does not restart the job.

An error saves no snapshot, because the ranks may be a step apart. A restart with the same number of
ranks is exact, since a snapshot holds whatever differs between them. With another number, every
rank starts from rank 0's state, and the epoch's running sums carry on.

## Sharded runs

With `Learner(shard=True)`, XLA splits each step by samples, gathers each weight where it is used
and scatters its gradient, all in one executable. Every float tensor of 4,096 elements or more that
the run holds or computes is sharded, including weight averages. It is split along the first axis
whose size is a multiple of the number of ranks, or else along the longest, with padding.

- Large weights are initialised, or read by `load_weights` or `from_pretrained`, when they are first
  needed. Overwriting their file in place before then gives an error.
- Any source other than a `Loader` must give all ranks the same batches, which is checked. Outside
  of a learner, a `Loader` gives each rank a different part, but the model needs the same inputs on
  all. Use `predict`, `evaluate` or a `Loader` with `shard=False`.
- Whatever reads a sharded tensor or computes with one must run on all ranks. That includes large
  `outputs`, and any tensor work or read inside a step. A single rank may read the loss and the
  metrics of a finished batch. A rank that proceeds alone gets an error and does not hang.
- Training waits while the ranks write a snapshot, which counts only once all its parts exist. To
  save weights, rank 0 collects them in a temporary file while the others wait.

Every rank holds a whole copy of a weight while it is in use, including a sparse table. The same is
true of the weights that a block under `pb.eager()` uses, of whatever the script reads or computes
before `fit`, of tensors that no layer's initialiser made, and of a model from `pb.from_torch`.
"""

from pullback.distributed._reduction import all_reduce, rank, world_size

__all__ = ["all_reduce", "rank", "world_size"]
