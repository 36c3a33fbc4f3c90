"""The scalar graph that every back end compiles: its nodes, their order, and their LLVM IR."""
