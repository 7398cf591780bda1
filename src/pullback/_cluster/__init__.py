"""The processes of one job, its ranks. JAX is imported when they first meet, and not before."""

import os

from pullback._cluster.launchers import membership

own = membership(os.environ)
rank, size = own.rank, own.size
