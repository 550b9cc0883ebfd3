"""ResNets trained from scratch with VOSo, on CIFAR-sized images."""
