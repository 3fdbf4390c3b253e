from helpers import assert_close

import sampan as sp
from sampan.zoo.recurrent import AttentionTranslator


def test_pytorchs_translator_is_the_same_model(torch):
    from benchmarks.contenders.torch_translator import TorchTranslator

    network = AttentionTranslator(7, 9, 6).eval()
    inputs = sp.randint(7, (3, 5)), sp.tensor([5, 1, 3]), sp.randint(9, (3, 4))
    peer = TorchTranslator(network, dropout=0.5).eval()
    assert_close(network(*inputs), peer(*map(torch.from_dlpack, inputs)))
