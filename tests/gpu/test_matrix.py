"""Every attention kernel of the built library, against float64."""

from attngen._verification import verify_kernel


def test_kernel(attention_kernel, device):
    verify_kernel(attention_kernel, device)


def test_other_kernel(other_kernel, device):
    verify_kernel(other_kernel, device)
