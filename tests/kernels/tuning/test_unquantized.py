from itertools import product

from nibblemoe.kernels.tuning import unquantized as tuning
from nibblemoe.kernels.tuning.device import GPUS


def test_both_products_of_a_layer_can_share_a_list_of_tiles():
    for rows, experts, gpu in product((1, 16, 300, 5000, 2**17), (1, 8, 384), GPUS.values()):
        tiles = [tuning.choose(rows, experts, k, gpu) for k in (16, 2048, 14336)]
        tiles += [tuning.for_unaligned_loads(tile, gpu) for tile in tiles]
        assert len({tile.block_ms[-1] for tile in tiles}) == 1
