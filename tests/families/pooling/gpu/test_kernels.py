from attngen._harness.kernels import verify_kernel


def test_kernel(family_kernel, device):
    verify_kernel(family_kernel, device)
