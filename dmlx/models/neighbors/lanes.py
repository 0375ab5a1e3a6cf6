"""The two lengths of the `dmlx.simd` vectors with which distances are computed.

A vector has `LANES` lanes, or `TILE` if it is a *line*, which holds a value for each row of a tile.
"""

from numba.core import codegen, config, types

from dmlx import simd

LANES = 16
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
TILE = 64 if "+avx512f" in _FEATURES else 16  # four such vectors of sums must fit in registers; no result depends on it
HAS_PAIR_PRODUCTS = "+avx512vnni" in _FEATURES  # whether `add_pair_products` is twice as quick as `multiply_add`

# load(array, index, count) returns the first `count` lanes from array.flat[index] on, and zeros in the others.
load = simd.partial_loader(LANES)
# load_line(array, line) returns one line of an array whose last axis has TILE items.
load_line = simd.loader(TILE, step=TILE)
# splat(value) returns the value in every lane, and splat_line(value) returns a line of it as float32.
splat = simd.repeater(LANES)
splat_line = simd.repeater(TILE, types.float32)
# transpose(lines, index, square) writes the columns to lines.flat[index:], lines.flat[index + TILE:] and so on.
transpose = simd.transposer(LANES, TILE)
