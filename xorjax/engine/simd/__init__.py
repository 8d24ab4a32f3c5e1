"""A small compiler from a jaxpr to vector code for the CPU, in which each lane has a run or an example of its own.

It knows JAX's primitives, and no model. A value is *varying* if it may differ between the lanes, and its elements are
then vectors. Any other value is *uniform*, and its elements are scalars.

`kernel.RunsInLanes` compiles a whole function of one run. `examples.ExamplesInLanes` compiles only its loops over
examples, and leaves the rest to XLA. graph.py defines the intermediate representation, and both run these passes:

1. translate.py inlines the jaxpr into a graph, and hoists invariants out of loops. The rules for the primitives are in
   elementwise.py (with elementary.py), indexing.py and reductions.py. For examples, summing.py adds up the lanes,
   and columns.py does without the spare ones.
2. fusion.py chooses which arrays are stored, and gives each of them loop nests that compute all the others in place.
3. schedule.py puts the nests in order, and allocates their arrays (with padding.py) in one block of scratch memory.
4. tiling.py chooses how many elements of a nest are computed together, in registers.
5. codegen.py emits LLVM IR (with builder.py): a function for each nest, and a handler that XLA can call.
6. kernel.py has LLVM compile that for this CPU, and calls it through `jax.ffi`.

docs/generated-code.md says when the compiler is used, how accurate its code is, and how to add a rule.
"""
