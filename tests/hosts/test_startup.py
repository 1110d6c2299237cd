"""`shard` in a program that starts no process group itself."""

from tests.programs import output_of

PROGRAM = """
import torch, tsharded
model = tsharded.shard(torch.nn.Linear(3, 2), precision="fp32")
model(torch.ones(4, 3)).sum().backward()
print(torch.distributed.get_world_size(), model.bias.grad.full_tensor().tolist())
"""


def test_plain_python_gets_a_group_of_one():
    assert output_of("-c", PROGRAM).splitlines()[-1] == "1 [4.0, 4.0]"
