"""CPU kernels for hidden Markov models.

Conventions of the packed kernels:

- K is the number of states, and `size` the number of packed rows. Step s of lane l has packed index
  ``s * lane_count + l``.
- Messages have shape (K, size + lane_count): step s of the messages belongs to the row before step s of the data.
- A transition matrix has shape (K, K) or, if it varies by row, (K, K, size). It holds logarithms unless the semiring
  is SCALED. A constant matrix is oriented for its direction, so that row k holds the terms of the sum for state k.
- ``band[k]`` is the index range outside which those terms are all impossible.
- `zero` is 0.0 or a vector of zeros. Its type selects whether a function processes one lane or all lanes.
"""
