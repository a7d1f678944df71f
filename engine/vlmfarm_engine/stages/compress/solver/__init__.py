"""The mathematics of our solver, on plain tensors. docs/solver.md gives the method in words.

Notation, for one linear layer with n inputs and m outputs:

    W [n, m]         its weights, transposed so that an output is a column
    X [tokens, n]    its inputs in the compressed model, and w [tokens] each token's weight
    H [n, n]         the Hessian, Xᵀ diag(w) X / Σw
    D [n, n]         the diagonal damping
    U [n, n]         the upper Cholesky factor: UᵀU = H + D. Its diagonal entries are the pivots

The steps are in `moments`, `channels`, `regularization`, `problem` and `rounding`, in that order. They build on:

    GPTQ    Frantar et al., arXiv:2210.17323: rounding with error feedback
    QuIP    Chee et al., arXiv:2307.13304: the same rounding (LDLQ) from a factor of H, with no inverse
    GPTAQ   Li et al., arXiv:2504.02692: fitting to the float model's outputs, and not to the layer's own
    AWQ     Lin et al., arXiv:2306.00978: channel scales that fold into the layer before
"""
