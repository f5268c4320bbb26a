from itertools import product

from nibblemoe.kernels.tuning import unquantized as tuning


def test_both_products_of_a_layer_can_share_a_list_of_tiles():
    for rows, experts, arch in product((1, 16, 300, 5000, 2**17), (1, 8, 384), (80, 90, 120)):
        tiles = [tuning.choose(rows, experts, k, arch) for k in (16, 2048, 14336)]
        tiles += [tuning.for_unaligned_loads(tile, arch) for tile in tiles]
        assert len({tile.block_ms[-1] for tile in tiles}) == 1
